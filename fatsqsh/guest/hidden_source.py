"""Supports a source-dir under /tmp, which Enroot hides with a tmpfs, by baking it elsewhere.

Lines in the image's /etc/fstab make Enroot mount the source in place. The install script supplies
whatever is still missing: under bwrap, after a fallback, and in images without those lines.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.mounts import make_mount_point, mount_holding, read_mounts
from fatsqsh.guest.once import done_text, once
from fatsqsh.guest.trees import copy_tree
from fatsqsh.portable import kernel
from fatsqsh.portable.constants import BAKED_SOURCE, HOME_IN_IMAGE, HOST_MOUNT_DIR, WRITABLE_FLAGS

_BAKED = Path(BAKED_SOURCE)
# Enroot mounts this tree of hard links to _BAKED. The install script of format 1 copies _BAKED over
# source-dir, which would destroy both if they were the same directory.
_MOUNTED = Path(HOME_IN_IMAGE, "tmp")
# This file tells the install script of any release that the container's source is in place.
_RECORD = Path(HOST_MOUNT_DIR + "-source")
_FSTAB = Path("/etc/fstab")
_LINE_START = f"${{ENROOT_ROOTFS}}{_MOUNTED}/"
_MOST_MOUNTS = 500


def bake_source(source_dir: Path) -> None:
    """Copy source-dir out of /tmp, so that the next container can see it."""
    forget_source()
    copy_tree(source_dir, _BAKED)


def restore_source(source_dir: Path) -> None:
    copy_tree(_BAKED, source_dir)


def forget_source() -> None:
    """Remove any baked source, including that of a base image that fatsqsh built."""
    shutil.rmtree(_BAKED, ignore_errors=True)
    if _MOUNTED.exists():
        shutil.rmtree(_MOUNTED)
        _write_fstab([])


def have_enroot_mount_source(source_dir: Path, key: str) -> None:
    now = int(time.time())  # an image keeps only whole seconds
    os.utime(_BAKED, (now, now))
    _MOUNTED.mkdir()
    places = _baked_paths(source_dir)
    mountable = [target for target, baked in places.items() if _can_mount(target, baked)]
    del mountable[_MOST_MOUNTS:]
    is_complete = len(mountable) == len(places)
    lines = []
    for number, target in enumerate(mountable):
        if places[target].is_dir():
            copy_tree(places[target], _MOUNTED / str(number), hard_links=True)
        elif is_complete:  # otherwise the format 1 script fails to replace the mounted file
            os.link(places[target], _MOUNTED / str(number))
        else:
            continue
        lines.append(_fstab_line(str(number), target))
    if is_complete:
        (_MOUNTED / "record").write_text(done_text(_version(key)))
        lines.append(_fstab_line("record", _RECORD))
    _write_fstab(lines)


def _baked_paths(source_dir: Path) -> dict[Path, Path]:
    """Maps each path under /tmp to its baked copy. /tmp itself is never mounted over."""
    if source_dir == Path("/tmp"):
        return {source_dir / entry.name: entry for entry in sorted(_BAKED.iterdir())}
    return {source_dir: _BAKED}


def _can_mount(target: Path, baked: Path) -> bool:
    """Enroot expands ${NAME} in an fstab, and its usual build cannot read an escaped space."""
    return not baked.is_symlink() and not re.search(r"[\s\\$]", str(target))


def _fstab_line(name: str, target: Path) -> str:
    return f"{_LINE_START}{name} {target} none x-create=auto,bind,nofail,silent 0 0"


def _write_fstab(new_lines: list[str]) -> None:
    lines = []
    with suppress(FileNotFoundError):
        lines = os.fsdecode(_FSTAB.read_bytes()).splitlines()
    lines = [line for line in lines if not line.startswith(_LINE_START)]
    _FSTAB.write_bytes(os.fsencode("".join(f"{line}\n" for line in lines + new_lines)))


def _version(key: str) -> str:
    return f"{key} {_BAKED.stat().st_mtime_ns}"


def show_source(source_dir: Path, key: str) -> None:
    """Put the baked source in place in a job. The job's mounts take precedence over it."""
    for mount in read_mounts():
        if mount.origin.endswith("//deleted") and f"{_MOUNTED}/" in mount.origin:
            with suppress(OSError):  # the base's source, which a fallback has replaced
                kernel.detach(mount.point)
    tmp = mount_holding(Path("/tmp"), read_mounts())
    if tmp is None or tmp.is_own_tmpfs:
        once(_RECORD, _version(key), lambda: _copy_around_mounts(source_dir))
    else:
        _mount_source(source_dir)


def _copy_around_mounts(source_dir: Path) -> None:
    mounts = read_mounts()
    if mount_holding(source_dir, mounts) == mount_holding(Path("/tmp"), mounts):
        copy_tree(_BAKED, source_dir, skipped={str(mount.point) for mount in mounts})


def _mount_source(source_dir: Path) -> None:
    """For a /tmp that is a host directory: create only mount points there, and copy no files."""
    places = _baked_paths(source_dir)
    mounts = read_mounts()
    tmp = mount_holding(Path("/tmp"), mounts)
    places = {path: places[path] for path in places if mount_holding(path, mounts) == tmp}
    if any(map(_has_content, places)):
        return
    try:
        for target, baked in places.items():
            if not baked.is_symlink():
                make_mount_point(target, baked.is_dir())
                kernel.bind(baked, target)
    except OSError:
        print(
            f"fatsqsh: the mount on /tmp hides {source_dir}, which is also in {_BAKED}; "
            f"to get it there, pass {WRITABLE_FLAGS}"
        )


def _has_content(path: Path) -> bool:
    """False for an empty file or directory, such as a mount point left by an earlier job."""
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0
