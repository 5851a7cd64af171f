"""A published image, and the stamp that it carries after the end of its squashfs.

The stamp holds what decides whether the image may be served: its format, its checksum, and its
inputs' ETag and digest. Being part of the file, it can be neither purged nor out of step with it.
Programs that read squashfs ignore it.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.files import read_json
from fatsqsh.cache.layout import Slot
from fatsqsh.model.key import FORMAT, LAYERED_FORMAT
from fatsqsh.model.manifest import Stamp
from fatsqsh.squashfs.superblock import PAGE, ImageError, page_aligned, read_superblock
from fatsqsh.support.records import JsonObject, from_json, parse_json

_MAGIC = b"fatsqsh\n"
_LARGEST_STAMP = 1 << 16


class Entry(NamedTuple):
    path: Path
    id: str  # differs between any two builds
    stamp: Stamp
    size: int
    below: Sequence[Path] = ()  # of a layered entry that `marks.use` has found whole


class NewerFormat(Exception):
    """A later release wrote this entry. It is a miss, and is left alone."""


def stamp_bytes(stamp: Stamp) -> bytes:
    data = _MAGIC + json.dumps(stamp.as_json()).encode()
    return data.ljust(page_aligned(len(data)), b"\0")


def fits_in_a_stamp(stamp: Stamp) -> bool:
    """With room for the name, the id and the checksum that sealing adds."""
    return len(stamp_bytes(stamp)) + PAGE <= _LARGEST_STAMP


def format_of(slot: Slot) -> int:
    if slot.is_layered:
        return LAYERED_FORMAT
    return FORMAT


def is_newer(document: JsonObject, ours: int = FORMAT) -> bool:
    """Whether a stamp or a manifest is of a later format than ours."""
    version = document.get("format")
    return isinstance(version, int) and version > ours


def file_id(status: os.stat_result) -> str:
    """Tells the versions of a file apart, where it has no stamp."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def read_stamp(descriptor: int, ours: int = FORMAT) -> Stamp:
    """Blank for a squashfs that has none. Raises ImageError or NewerFormat."""
    end_of_squashfs = page_aligned(read_superblock(descriptor).bytes_used)
    tail = os.pread(descriptor, _LARGEST_STAMP, end_of_squashfs)
    if not tail:
        return Stamp()
    document = parse_json(tail.removeprefix(_MAGIC).rstrip(b"\0"))
    if is_newer(document, ours):
        raise NewerFormat
    if not document or len(tail) % PAGE:
        raise ImageError("its last block is damaged or cut short")
    return from_json(Stamp, document)


def inspect(slot: Slot) -> Entry:
    """Raises OSError, ImageError or NewerFormat unless it holds a whole image of our format."""
    descriptor = os.open(slot.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if _manifest_is_newer(slot):
            raise NewerFormat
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
        return _manifest_is_newer(slot)
    return False


def _manifest_is_newer(slot: Slot) -> bool:
    if not slot.path.name.startswith("fat-"):  # bases and layers have no manifest
        return False
    return is_newer(read_json(slot.path.with_suffix(".json")))
