"""Checks images and layers for damage, and removes the damaged ones."""

from __future__ import annotations

import os
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import checksum, events
from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.checksum import hash_range
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry, NewerFormat, images_below, inspect, read_stamp
from fatsqsh.cache.layout import Slot
from fatsqsh.cache.marks import take
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import LAYERED_FORMAT
from fatsqsh.core.units import MIB
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError

# The job's GPUs idle during `check_small_layers`, so the rest is left to `verify --deep`.
_MOST_BYTES_READ = 16 * MIB


class VerifyState(StrEnum):
    OK = "ok"
    DAMAGED = "damaged"
    REMOVED = "removed"  # it was damaged
    UNREADABLE = "unreadable"
    SKIPPED = "skipped"


class Verdict(NamedTuple):
    name: str
    state: VerifyState
    detail: str


def verify(cache: Cache, slot: Slot, deep: bool, repair: bool) -> Verdict:
    try:
        before = _identity(slot)
        try:
            return Verdict(slot.name, VerifyState.OK, _check(cache, inspect(slot), deep))
        except ImageError as error:
            damage = str(error)
        if _identity(slot) != before:
            return Verdict(slot.name, VerifyState.SKIPPED, "it was replaced just now")
        if not (repair and take(cache, slot, lambda: _identity(slot) == before)):
            return Verdict(slot.name, VerifyState.DAMAGED, damage)
    except NewerFormat:
        return Verdict(slot.name, VerifyState.SKIPPED, "it is of a newer format")
    except FileNotFoundError:
        return Verdict(slot.name, VerifyState.SKIPPED, "it was removed just now")
    except OSError as error:
        return Verdict(slot.name, VerifyState.UNREADABLE, error.strerror or str(error))
    events.record_removal(cache, slot.name, f"damaged: {damage}")
    return Verdict(slot.name, VerifyState.REMOVED, damage)


def _identity(slot: Slot) -> tuple[int, int]:
    status = os.lstat(slot.path)
    return status.st_ino, status.st_mtime_ns


def _check(cache: Cache, entry: Entry, deep: bool) -> str:
    """Check an image, and return a description of what was checked. Raises ImageError."""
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


def check_small_layers(layers: Sequence[Path]) -> None:
    """Verify the smallest layers, up to _MOST_BYTES_READ in all. Raises a Failure on damage."""
    bytes_read = 0
    for layer in sorted(layers, key=lambda path: path.stat().st_size):
        bytes_read += layer.stat().st_size
        if bytes_read > _MOST_BYTES_READ:
            return
        try:
            compare_with_checksum(layer)
        except ImageError as error:
            raise Failure(Cause.BASE, f"the layer {layer} is damaged: {error}") from None


def retire_damaged(cache: Cache, layers: Sequence[Path]) -> None:
    """Verify each layer in full and remove the damaged ones. Entries above those then miss."""
    for path in layers:
        slots = (cache.stack(path.stem), cache.layer(path.stem), cache.wheels(path.stem))
        for slot in (*slots, cache.slot_at(path)):
            if slot and slot.path == path:
                verify(cache, slot, deep=True, repair=True)


def may_build_on(cache: Cache, layers: Sequence[Path]) -> bool:
    try:
        check_small_layers(layers)
    except (Failure, OSError) as error:
        report.note(f"{error}; not using it")
        retire_damaged(cache, layers)
        return False
    return True


def compare_with_checksum(layer: Path) -> None:
    """Raises ImageError."""
    with Image(layer) as image:
        for part in read_stamp(image.descriptor, LAYERED_FORMAT).checksum:
            if hash_range(image.descriptor, part.offset, part.length) != part:
                raise ImageError("its checksum is wrong")
