"""Reads a published image, the stamp after the end of its squashfs, and the images below it.

The stamp holds what decides whether the image may be served: its format, its checksum, and its
inputs' ETag and digest. As part of the file, the stamp cannot be purged or be out of step with the
image. Programs that read squashfs ignore it.
"""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.layout import Area, Slot
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import LowerImage, Stamp
from fatsqsh.core.records import JsonObject, from_json, parse_json, to_json
from fatsqsh.core.request import FORMAT, LAYERED_FORMAT, digest
from fatsqsh.core.units import MIB, show_size
from fatsqsh.squashfs.superblock import PAGE, ImageError, page_aligned, read_superblock

_MAGIC = b"fatsqsh\n"
_LARGEST_STAMP = 16 * MIB

# Others may have written a stamp or a stub, so a slot name in one must not lead out of the cache.
SLOT_NAME = r"[0-9a-z-]+"


class Entry(NamedTuple):
    path: Path
    id: str  # differs between any two builds
    stamp: Stamp
    size: int
    below: Sequence[Path] = ()  # the lower images, once `marks.use` has checked them


class NewerFormat(Exception):
    """A later release wrote this entry. It is a miss, and is left alone."""


def stamp_bytes(stamp: Stamp) -> bytes:
    data = _MAGIC + json.dumps(to_json(stamp)).encode()
    if len(data) > _LARGEST_STAMP:
        problem = f"the record of the build's inputs would pass {show_size(_LARGEST_STAMP)}"
        raise Failure(Cause.RECIPE, f"{problem}; use fewer requirements with URLs")
    return data.ljust(page_aligned(len(data)), b"\0")


def format_of(slot: Slot) -> int:
    if slot.is_layered:
        return LAYERED_FORMAT
    return FORMAT


def is_newer(document: JsonObject, ours: int = FORMAT) -> bool:
    """Whether a stamp or a manifest is of a later format than ours."""
    version = document.get("format")
    return isinstance(version, int) and version > ours


def file_id(status: os.stat_result) -> str:
    """An id for this version of a file that has no stamp."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def read_stamp(descriptor: int, ours: int = FORMAT) -> Stamp:
    """The image's stamp, or a blank one if it has none. Raises ImageError or NewerFormat."""
    end_of_squashfs = page_aligned(read_superblock(descriptor).bytes_used)
    length = min(os.fstat(descriptor).st_size - end_of_squashfs, _LARGEST_STAMP)
    tail = os.pread(descriptor, max(0, length), end_of_squashfs)
    if not tail:
        return Stamp()
    document = parse_json(tail.removeprefix(_MAGIC).rstrip(b"\0"))
    if is_newer(document, ours):
        raise NewerFormat
    stamp = from_json(Stamp, document)
    if not document or stamp is None or len(tail) % PAGE:
        raise ImageError("its last block is damaged or cut short")
    return stamp


def inspect(slot: Slot) -> Entry:
    """The slot's entry. Raises OSError, ImageError or NewerFormat if it is not a usable image."""
    descriptor = os.open(slot.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("it is not a file")
        stamp = read_stamp(descriptor, format_of(slot))
    finally:
        os.close(descriptor)
    if stamp.name not in (None, slot.name):
        raise ImageError(f"it was built for {stamp.name}")
    if slot.is_layered and not stamp.below:
        raise ImageError("its stamp does not say what it lies on")
    return Entry(slot.path, stamp.id or file_id(status), stamp, status.st_size)


def peek(slot: Slot) -> Entry | None:
    """The slot's entry, without counting that as a use."""
    try:
        return inspect(slot)
    except (FileNotFoundError, ImageError, NewerFormat):
        return None
    except OSError:
        if slot.path.is_symlink() or slot.path.is_dir():
            return None
        raise


def has_newer_format(slot: Slot) -> bool:
    try:
        inspect(slot)
    except NewerFormat:
        return True
    except (OSError, ImageError):
        pass
    return False


def base_as_lower(cache: Cache, path: Path) -> LowerImage:
    slot = cache.slot_at(path)
    entry = slot and peek(slot)
    if slot and entry:
        return LowerImage(entry.id, slot=slot.name)
    return LowerImage(file_id(path.stat()), path=str(path))


def layer_as_lower(entry: Entry) -> LowerImage:
    return LowerImage(entry.id, slot=entry.stamp.name)


def lower_slots(entry: Entry) -> list[str]:
    names = [lower.slot or "" for lower in entry.stamp.below or ()]
    return [name for name in names if re.fullmatch(SLOT_NAME, name)]


def images_below(cache: Cache, entry: Entry) -> list[Path]:
    """The images below `entry`, the lowest first. Raises ImageError if one is gone or replaced."""
    return [_locate(cache, lower) for lower in entry.stamp.below or ()]


def copy_of_local_base(cache: Cache, lower: LowerImage) -> Slot:
    """Where a pin keeps a base that lies outside the cache, and so may change or go."""
    return cache.base(f"{digest(lower.path)}-{digest(lower.id)}")


def replaced_build(cache: Cache, slot: Slot, build: str) -> Entry | None:
    """An earlier build of a fat image or a layered entry, under its link in held/."""
    for link in cache.area(Area.HELD).glob(f"{slot.name}.*"):
        entry = peek(slot._replace(path=link))
        if entry and entry.id == build:
            return entry
    return None


def _locate(cache: Cache, lower: LowerImage) -> Path:
    if re.fullmatch(SLOT_NAME, lower.slot or ""):
        slot = cache.slot(lower.slot or "")
        path = slot.path
        current = peek(slot)
        if current and current.id == lower.id:
            return path
        is_replaced = current is not None
        kept = replaced_build(cache, slot, lower.id)
    else:
        path = Path(lower.path or "")
        is_replaced = path.is_file()
        if is_replaced and file_id(os.stat(path)) == lower.id:
            return path
        kept = peek(copy_of_local_base(cache, lower))
    if kept:
        return kept.path
    if is_replaced:
        raise ImageError(f"it lies on {path}, which has been replaced")
    raise ImageError(f"it lies on {path}, which is gone or damaged")
