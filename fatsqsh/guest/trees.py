"""Copies source trees."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Container

from fatsqsh.guest.common import BAKED_SOURCE, HOST_MOUNT_DIR, is_hidden


def keep_hidden_source(source_dir: Path) -> None:
    """Keep a source tree that lies under /tmp where the next container can see it."""
    shutil.rmtree(BAKED_SOURCE, ignore_errors=True)
    if is_hidden(str(source_dir)):
        copy_tree(source_dir, Path(BAKED_SOURCE))


def copy_tree(source: Path, target: Path, linked: Container[str] = ()) -> None:
    """Merge `source` into `target`. Unlike shutil.copytree, it replaces what is there and follows no link in it."""
    target.mkdir(parents=True, exist_ok=True)
    for entry in os.scandir(source):
        if entry.path.startswith(HOST_MOUNT_DIR) and str(source) == "/tmp":
            continue
        path, is_directory = target / entry.name, entry.is_dir(follow_symlinks=False)
        if os.path.lexists(path):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif not is_directory:
                shutil.rmtree(path)
        if entry.path in linked:
            os.symlink(entry.path, path)
        elif is_directory:
            copy_tree(Path(entry.path), path, linked)
            shutil.copystat(entry.path, path)
        elif entry.is_symlink() or entry.is_file():
            shutil.copy2(entry.path, path, follow_symlinks=False)
