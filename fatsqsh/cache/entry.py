"""A published image, and the stamp that it carries after the end of its squashfs.

The stamp holds what decides whether the image may be served: its format, its checksum, its inputs' ETag and digest.
Being part of the file, it can be neither purged nor out of step with it. Programs that read squashfs ignore it.
"""

from __future__ import annotations

import json
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.cache.files import parse_json, read_json
from fatsqsh.cache.layout import Slot
from fatsqsh.model.key import FORMAT
from fatsqsh.squashfs.superblock import PAGE, ImageError, page_aligned, read_superblock

_MAGIC = b"fatsqsh\n"
_LARGEST_STAMP = 1 << 16


class Entry(NamedTuple):
    path: Path
    id: str  # differs between any two builds
    stamp: dict[str, Any]
    size: int


class NewerFormat(Exception):
    """A later release wrote this entry. It is a miss, and is left alone."""


def stamp_bytes(stamp: dict[str, Any]) -> bytes:
    data = _MAGIC + json.dumps({"format": FORMAT, **stamp}).encode()
    return data.ljust(page_aligned(len(data)), b"\0")


def is_newer(document: dict[str, Any]) -> bool:
    version = document.get("format")
    return isinstance(version, int) and version > FORMAT


def read_stamp(descriptor: int) -> dict[str, Any]:
    """Empty for a squashfs that has none."""
    tail = os.pread(
        descriptor, _LARGEST_STAMP, page_aligned(read_superblock(descriptor).bytes_used)
    )
    stamp = parse_json(tail.removeprefix(_MAGIC).rstrip(b"\0"))
    if tail and not is_newer(stamp) and (not stamp or len(tail) % PAGE):
        raise ImageError("its last block is damaged or cut short")
    return stamp


def inspect(slot: Slot) -> Entry:
    """Raises OSError, ImageError or NewerFormat unless the slot holds a whole image of our format."""
    descriptor = os.open(slot.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if _manifest_is_newer(slot):
            raise NewerFormat
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("it is not a file")
        stamp = read_stamp(descriptor)
    finally:
        os.close(descriptor)
    if is_newer(stamp):
        raise NewerFormat
    if stamp.get("name", slot.name) != slot.name:
        raise ImageError(f"it was built for {stamp['name']}")
    return Entry(
        slot.path,
        stamp.get("id") or f"{status.st_size}-{status.st_mtime_ns}",
        stamp,
        status.st_size,
    )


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
    return slot.path.name.startswith("fat-") and is_newer(read_json(slot.path.with_suffix(".json")))
