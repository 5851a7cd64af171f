"""Spreads a large image over several of Lustre's servers, unless an admin has chosen a layout."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache
from fatsqsh.core import process

# A progressive layout, so that only a large image spreads over several servers.
_STRIPES = "-E 256M -c 1 -E 4G -c 4 -E -1 -c 16"
# What `lfs getstripe` prints where nobody chose a layout: zeros, or Lustre's own single stripe.
_NO_CHOICE = re.compile(
    r"stripe_count: (0 stripe_size: 0|1 stripe_size: (1048576|4194304))"
    r"( pattern: (0|raid0))? stripe_offset: -1"
)


def create_striped(cache: Cache, path: Path) -> int:
    """Create a file for writing. Lustre fixes a file's layout as the file is created."""
    if process.which("lfs"):
        cache.mkdir(path.parent)
        if options := _layout_options(cache, path.parent):
            # On any other file system this fails, and makes no file or a plain one.
            process.capture(["lfs", "setstripe", *options, path])
            with suppress(FileNotFoundError):
                os.chmod(path, cache.file_mode)
                return cache.open(path, flags=0)
    return cache.open(path)


def _layout_options(cache: Cache, directory: Path) -> list[str]:
    """Empty if a new file in `directory` inherits the admin's layout."""
    inherited = _chosen_layout(directory)
    # A layout that is set on the cache does not reach the directories that it has already.
    if _chosen_layout(cache.root) not in ("", inherited):
        return [f"--copy={cache.root}"]
    return [] if inherited else _STRIPES.split()


def _chosen_layout(directory: Path) -> str:
    printed = process.capture(["lfs", "getstripe", "-d", "--raw", directory]).stdout
    layout = " ".join(printed.replace(str(directory), "").split())
    return "" if _NO_CHOICE.fullmatch(layout) else layout
