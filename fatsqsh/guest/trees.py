"""Copies source trees as they are."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Container

from fatsqsh.core.constants import HOST_MOUNT_DIR
from fatsqsh.core.file_copier import FileCopier


def copy_tree(
    source: Path,
    target: Path,
    linked: Container[str] = (),
    copier: FileCopier | None = None,
) -> None:
    """Merge `source` into `target`, replacing what is there and following no link in it.

    The `linked` paths of `source` become symbolic links.
    """
    copier = copier or FileCopier()
    target.mkdir(parents=True, exist_ok=True)
    for entry in os.scandir(source):
        path = target / entry.name
        is_host_mount = entry.path.startswith(HOST_MOUNT_DIR) and str(source) == "/tmp"
        is_directory = entry.is_dir(follow_symlinks=False)
        if is_host_mount:
            continue
        _make_room(path, is_directory)
        if entry.path in linked:
            os.symlink(entry.path, path)
        elif is_directory:
            copy_tree(Path(entry.path), path, linked, copier)
            shutil.copystat(entry.path, path)
        else:
            copier.copy(Path(entry.path), path)


def _make_room(path: Path, for_directory: bool) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif not for_directory:
        shutil.rmtree(path)
