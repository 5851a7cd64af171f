"""Supports a source-dir under /tmp, which Enroot hides with a tmpfs, by baking it elsewhere.

Lines in the image's /etc/fstab make Enroot mount the source in place. show_source.py supplies
whatever is still missing: under bubblewrap, and for paths that an fstab cannot spell.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from fatsqsh.core.constants import BAKED_SOURCE, HOME_IN_IMAGE
from fatsqsh.guest.trees import copy_tree

_BAKED = Path(BAKED_SOURCE)
_FSTAB = Path("/etc/fstab")
_ROOT = "${ENROOT_ROOTFS}"
_MOST_MOUNTS = 500


def bake_source(source_dir: Path) -> None:
    """Copy source-dir out of /tmp, so that the next container can see it."""
    forget_source()
    copy_tree(source_dir, _BAKED)


def restore_source(source_dir: Path) -> None:
    copy_tree(_BAKED, source_dir)


def forget_source() -> None:
    """Remove any baked source, including that of a base image that fatsqsh built."""
    if _BAKED.exists():
        shutil.rmtree(_BAKED)
        _write_fstab([])


def have_enroot_mount_source(source_dir: Path) -> None:
    places = {source_dir: _BAKED}
    if source_dir == Path("/tmp"):  # /tmp itself is never mounted over
        places = {source_dir / entry.name: entry for entry in sorted(_BAKED.iterdir())}
    lines = [
        f"{_ROOT}{baked} {target} none x-create=auto,bind,nofail,silent 0 0"
        for target, baked in places.items()
        if _can_mount(target, baked)
    ]
    _write_fstab(lines[:_MOST_MOUNTS])


def _can_mount(target: Path, baked: Path) -> bool:
    """Enroot expands ${NAME} in an fstab, and its usual build cannot read an escaped space."""
    is_plain = not baked.is_symlink() and (baked.is_dir() or baked.is_file())
    return is_plain and not re.search(r"[\s\\$]", str(target))


def _write_fstab(new_lines: list[str]) -> None:
    """Replace our lines in the image's fstab, and keep the others."""
    lines = []
    with suppress(FileNotFoundError):
        lines = os.fsdecode(_FSTAB.read_bytes()).splitlines()
    lines = [line for line in lines if not line.startswith(f"{_ROOT}{HOME_IN_IMAGE}/")]
    _FSTAB.write_bytes(os.fsencode("".join(f"{line}\n" for line in lines + new_lines)))
