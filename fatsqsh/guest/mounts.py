"""Reads the mounts of a job's container, restores lost ones, and mounts overlays on the root."""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

from fatsqsh.portable import kernel
from fatsqsh.portable.constants import HOME_IN_IMAGE
from fatsqsh.portable.errors import Cause, InstallError

# The source name of the overlays and tmpfs mounted below. `read_mounts` counts them as the root.
PART_OF_ROOT = "fatsqsh-root"

_UPPER_DIRECTORIES = Path(HOME_IN_IMAGE, "changes")


class Mounted(NamedTuple):
    """A line of /proc/self/mountinfo."""

    id: int
    point: Path
    origin: str  # the mounted path, within its file system
    kind: str
    writable: bool

    @property
    def is_own_tmpfs(self) -> bool:
        """Whether this is a tmpfs that ends with the container, like Enroot's on /tmp and /run."""
        return self.kind == "tmpfs" and self.origin == "/"


def is_within(path: Path, directory: Path) -> bool:
    return path == directory or directory in path.parents


def read_mounts() -> list[Mounted]:
    """All mounts but the root, shallowest first. Of several at one path, the last is visible."""
    mounts = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = [_unescape(field) for field in line.split(" ")]
        number, _, _, origin, point, options = fields[:6]
        kind, name, _ = fields[-3:]
        if point != "/" and name != PART_OF_ROOT:
            mounts.append(Mounted(int(number), Path(point), origin, kind, options.startswith("rw")))
    return sorted(mounts, key=lambda mount: len(mount.point.parts))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def mount_holding(path: Path, mounts: Iterable[Mounted]) -> Mounted | None:
    """None for a path on the root itself."""
    real = Path(os.path.realpath(path))
    holder = None
    for mount in mounts:
        if is_within(real, mount.point):
            holder = mount
    return holder


def outermost(mounts: list[Mounted]) -> list[Mounted]:
    visible = {mount.point: mount for mount in mounts}
    return [mount for point, mount in visible.items() if visible.keys().isdisjoint(point.parents)]


def make_mount_point(path: Path, is_directory: bool) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_directory:
        path.mkdir()
    else:
        path.touch()


@contextmanager
def mounts_kept() -> Iterator[None]:
    """Afterwards, put back each mount that has gone or moved.

    A step may remove or rename a path that is a mount point only here, in the job's namespace.
    Linux then detaches the mount, or moves it along.
    """
    with ExitStack() as stack:
        for mount in outermost(read_mounts()):
            clone = None
            with suppress(OSError):  # cloning needs root and Linux 5.2, and is seldom used
                clone = kernel.clone_mount(mount.point)
                stack.callback(os.close, clone)
            stack.callback(_put_back, mount, clone)
        yield


def _put_back(mount: Mounted, clone: int | None) -> None:
    places = [now.point for now in read_mounts() if now.id == mount.id]
    if places == [mount.point]:
        return
    message = f"the install removed or replaced {mount.point}; mount that somewhere else"
    if clone is None:
        raise InstallError(Cause.RUNTIME, message)
    try:
        for place in places:
            kernel.detach(place)
        point = Path(os.path.realpath(mount.point))
        make_mount_point(point, os.path.isdir(f"/proc/self/fd/{clone}"))
        kernel.attach_clone(clone, point)
    except OSError:
        raise InstallError(Cause.RUNTIME, message) from None


def make_directories_removable() -> None:
    """Repair a root that Enroot has mounted rather than unpacked, in the job's own namespace.

    Enroot mounts its overlay without `userxattr`, so removing a directory of the image fails with
    EIO, and with it every upgrade of a package. Our overlays have that option.
    """
    if _UPPER_DIRECTORIES.exists() or not _root_lacks_xattrs():
        return
    try:
        _mount_changes()
        for directory in _top_directories():
            _overlay(directory, _UPPER_DIRECTORIES)
    except OSError as error:
        print(
            f"fatsqsh: an install cannot remove directories from this mounted image ({error}); "
            "if it fails with an I/O error, pass --container-name=NAME to srun, "
            "which has pyxis unpack the image",
            flush=True,
        )


def discard_writes(changes: Path) -> None:
    """Send this namespace's further writes to throwaway overlays, as far as the kernel allows."""
    with suppress(OSError):
        kernel.mount("tmpfs", PART_OF_ROOT, changes, "mode=700")
    for directory in _top_directories():
        with suppress(OSError):
            _overlay(directory, changes)


def _top_directories() -> list[Path]:
    mount_points = [mount.point for mount in read_mounts()]
    paths = [path for path in sorted(Path("/").iterdir()) if re.fullmatch(r"\w[\w.-]*", path.name)]
    return [
        one for one in paths if one.is_dir() and not one.is_symlink() and one not in mount_points
    ]


def _root_lacks_xattrs() -> bool:
    """Probe by moving a new directory into the image's /, for which an overlay needs xattrs."""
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
    """Keep the overlays' changes in memory, as Enroot does for a mounted root."""
    _UPPER_DIRECTORIES.mkdir()
    kernel.mount("tmpfs", PART_OF_ROOT, _UPPER_DIRECTORIES, "mode=700")
    os.setxattr(_UPPER_DIRECTORIES, "user.fatsqsh", b"")  # fails before Linux 6.6: no tmpfs xattrs


def _overlay(directory: Path, changes: Path) -> None:
    upper = changes / directory.name / "upper"
    work = changes / directory.name / "work"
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
