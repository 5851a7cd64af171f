"""Repairs a root that Enroot has mounted rather than unpacked.

Enroot mounts its overlay without `userxattr`, so removing a directory of the image fails with EIO,
and with it every upgrade of a package. An overlay of ours on each top directory has that option.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
from pathlib import Path

from fatsqsh.guest import kernel
from fatsqsh.guest.common import HOME_IN_IMAGE
from fatsqsh.guest.mounts import PART_OF_ROOT, outermost, read_mounts

_CHANGES = Path(HOME_IN_IMAGE, "changes")


def make_directories_removable() -> None:
    """In the job's own namespace, since that is where the install has to be seen."""
    if _CHANGES.exists() or not _root_lacks_xattrs():
        return
    try:
        _mount_changes()
        mount_points = [mount.point for mount in read_mounts()]
        for path in sorted(Path("/").iterdir()):
            is_plain = path.is_dir() and not path.is_symlink() and path not in mount_points
            if is_plain and re.fullmatch(r"\w[\w.-]*", path.name):
                _overlay(path)
    except OSError as error:
        print(
            f"fatsqsh: an install cannot remove directories from this mounted image ({error}); "
            "if it fails with an I/O error, pass --container-name=NAME to srun, "
            "which has pyxis unpack the image",
            flush=True,
        )


def _root_lacks_xattrs() -> bool:
    """An overlay needs them also to move a new directory into one of the image's."""
    probe = tempfile.mkdtemp(dir=HOME_IN_IMAGE)
    moved = "/." + os.path.basename(probe)
    try:
        os.rename(probe, moved)
    except OSError as error:
        os.rmdir(probe)
        return error.errno == errno.EXDEV
    os.rmdir(moved)
    return False


def _mount_changes() -> None:
    """In memory, where Enroot keeps such a root's changes too."""
    _CHANGES.mkdir()
    kernel.mount("tmpfs", PART_OF_ROOT, _CHANGES, "mode=700")
    os.setxattr(_CHANGES, "user.fatsqsh", b"")  # a tmpfs has these from Linux 6.6 on


def _overlay(directory: Path) -> None:
    upper = _CHANGES / directory.name / "upper"
    work = _CHANGES / directory.name / "work"
    upper.mkdir(parents=True)
    work.mkdir()
    shutil.copystat(directory, upper)
    # The overlay would hide the mounts below it, so they are lifted off and put back on top.
    below = [mount.point for mount in outermost(read_mounts()) if directory in mount.point.parents]
    clones = {}
    try:
        for point in below:
            clone = kernel.clone_mount(point)
            kernel.detach(point)
            clones[point] = clone
        options = f"lowerdir={directory},upperdir={upper},workdir={work},userxattr"
        kernel.mount("overlay", PART_OF_ROOT, directory, options)
    finally:
        for point, clone in clones.items():
            kernel.attach_clone(clone, point)
            os.close(clone)
