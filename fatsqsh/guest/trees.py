"""Copies source trees."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path
from typing import Container

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.copying import FileCopier
from fatsqsh.guest.mounts import is_within, read_mounts


def copy_tree(
    source: Path,
    target: Path,
    linked: Container[str] = (),
    skipped: Container[str] = (),
    hard_links: bool = False,
    copier: FileCopier | None = None,
) -> None:
    """Merge `source` into `target`, replacing what is there and following no link in it.

    The `linked` paths of `source` become symbolic links. The `skipped` paths of `target` stay.
    """
    copier = copier or FileCopier()
    target.mkdir(parents=True, exist_ok=True)
    for entry in os.scandir(source):
        path = target / entry.name
        is_ours = entry.path.startswith(HOST_MOUNT_DIR) and str(source) == "/tmp"
        is_directory = entry.is_dir(follow_symlinks=False)
        if is_ours or str(path) in skipped or not _make_room(path, is_directory):
            continue
        if entry.path in linked:
            os.symlink(entry.path, path)
        elif is_directory:
            copy_tree(Path(entry.path), path, linked, skipped, hard_links, copier)
            shutil.copystat(entry.path, path)
        elif hard_links and not entry.is_symlink():
            os.link(entry.path, path)
        else:
            copier.copy(Path(entry.path), path)


def _make_room(path: Path, for_directory: bool) -> bool:
    """False where a mount is in the way, which then wins."""
    if not os.path.lexists(path):
        return True
    try:
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif os.statvfs(path).f_flag & os.ST_RDONLY:
            return False
        elif not for_directory:
            if _holds_mount(path):
                return False
            shutil.rmtree(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def _holds_mount(directory: Path) -> bool:
    return any(is_within(mount.point, directory.resolve()) for mount in read_mounts())
