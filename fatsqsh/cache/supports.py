"""What a layered entry lies on: its base and its layers, each as it was when it was built on."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fatsqsh.cache.entry import Entry, file_id, peek
from fatsqsh.cache.layout import Cache
from fatsqsh.model.manifest import Support
from fatsqsh.squashfs.superblock import ImageError

# A stamp is a file in the cache, so the names in it are not allowed to lead elsewhere.
_SLOT_NAME = r"[0-9a-z-]+"


def base_as_support(cache: Cache, path: Path) -> Support:
    slot = cache.slot_at(path)
    entry = slot and peek(slot)
    if slot and entry:
        return Support(entry.id, slot=slot.name)
    return Support(file_id(path.stat()), path=str(path))


def layer_as_support(entry: Entry) -> Support:
    return Support(entry.id, slot=entry.stamp.name)


def supporting_slots(entry: Entry) -> list[str]:
    names = [support.slot or "" for support in entry.stamp.below or ()]
    return [name for name in names if re.fullmatch(_SLOT_NAME, name)]


def images_below(cache: Cache, entry: Entry) -> list[Path]:
    """The lowest first. Raises ImageError unless each is the very one that `entry` was built on."""
    return [_locate(cache, support) for support in entry.stamp.below or ()]


def _locate(cache: Cache, support: Support) -> Path:
    found = None
    if re.fullmatch(_SLOT_NAME, support.slot or ""):
        slot = cache.slot(support.slot or "")
        path = slot.path
        if entry := peek(slot):
            found = entry.id
    else:
        path = Path(support.path or "")
        if path.is_file():
            found = file_id(os.stat(path))
    if found is None:
        raise ImageError(f"it lies on {path}, which is gone or damaged")
    if found != support.id:
        raise ImageError(f"it lies on {path}, which has been replaced")
    return path
