"""Checks that images are whole, and takes those that are not out of service."""

from __future__ import annotations

import os
from enum import StrEnum
from typing import NamedTuple

from fatsqsh.cache import checksum, events
from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.entry import Entry, NewerFormat, inspect
from fatsqsh.cache.layout import Cache, Slot
from fatsqsh.cache.marks import take
from fatsqsh.cache.supports import images_below
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError


class State(StrEnum):
    OK = "ok"
    DAMAGED = "damaged"
    REMOVED = "removed"  # it was damaged
    UNREADABLE = "unreadable"
    SKIPPED = "skipped"


class Verdict(NamedTuple):
    name: str
    state: State
    detail: str


def verify(cache: Cache, slot: Slot, deep: bool, repair: bool) -> Verdict:
    try:
        before = _identity(slot)
        try:
            return Verdict(slot.name, State.OK, _check(cache, inspect(slot), deep))
        except ImageError as error:
            damage = str(error)
        if _identity(slot) != before:
            return Verdict(slot.name, State.SKIPPED, "it was replaced just now")
        if not (repair and take(cache, slot, lambda: _identity(slot) == before)):
            return Verdict(slot.name, State.DAMAGED, damage)
    except NewerFormat:
        return Verdict(slot.name, State.SKIPPED, "it is of a newer format")
    except FileNotFoundError:
        return Verdict(slot.name, State.SKIPPED, "it was removed just now")
    except OSError as error:
        return Verdict(slot.name, State.UNREADABLE, error.strerror or str(error))
    events.record_removal(cache, slot.name, f"damaged: {damage}")
    return Verdict(slot.name, State.REMOVED, damage)


def _identity(slot: Slot) -> tuple[int, int]:
    status = os.lstat(slot.path)
    return status.st_ino, status.st_mtime_ns


def _check(cache: Cache, entry: Entry, deep: bool) -> str:
    """What was checked. Raises ImageError."""
    images_below(cache, entry)
    parts = entry.stamp.checksum
    if not parts and entry.path.parent == cache.root:
        # An image that was cut short exactly at its stamp looks whole. Only its manifest can tell.
        published_size = manifest_of(cache, entry.path.stem.removeprefix("fat-")).size
        if published_size not in (None, entry.size):
            raise ImageError(f"it has {entry.size} bytes, and was published with {published_size}")
    with Image(entry.path) as image:
        if not deep:
            return "size and superblock"
        if not parts:
            read_tree(image)
            return "tables; it has no checksum"
        for part in parts:
            if checksum.hash_range(image.descriptor, part.offset, part.length) != part:
                raise ImageError(
                    f"the checksum of bytes {part.offset} to {part.offset + part.length} is wrong"
                )
        return "checksum"
