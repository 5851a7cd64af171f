"""An image's checksum: a SHA-256 for each of a few consecutive ranges.

A graft is mostly its base. With ranges, the base is hashed once for all the images that are made from it, and because
the hash is of the source, `verify --deep` also finds a copy that went wrong.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.cache.entry import read_stamp
from fatsqsh.cache.files import read_json, write_json
from fatsqsh.cache.layout import Cache
from fatsqsh.model.key import digest
from fatsqsh.squashfs.superblock import LAYOUT, ImageError, Superblock, page_aligned
from fatsqsh.support import tasks


class Part(NamedTuple):
    offset: int
    length: int
    sha256: str


def hash_range(descriptor: int, offset: int, length: int) -> Part:
    state, buffer, position = hashlib.sha256(), memoryview(bytearray(1 << 20)), offset
    while count := os.preadv(descriptor, [buffer[: offset + length - position]], position):
        tasks.checkpoint()
        state.update(buffer[:count])
        position += count
    return Part(offset, length, state.hexdigest())


def parts_in(stamp: dict[str, Any]) -> list[Part]:
    try:
        return [
            Part(int(part["offset"]), int(part["length"]), part["sha256"])
            for part in stamp["checksum"]
        ]
    except (KeyError, TypeError, ValueError):
        return []


def complete(descriptor: int, superblock: Superblock, known: Sequence[Part]) -> list[Part]:
    """`known`, and parts for the rest of the squashfs. Otherwise one part is the range that a graft copies."""
    known = known or [
        hash_range(descriptor, LAYOUT.size, page_aligned(superblock.inode_table) - LAYOUT.size)
    ]
    parts, position = [], 0
    for part in [*sorted(known), Part(page_aligned(superblock.bytes_used), 0, "")]:
        if part.offset > position:
            parts.append(hash_range(descriptor, position, part.offset - position))
        parts.append(part)
        position = part.offset + part.length
    return parts[:-1]


def remembered(cache: Cache, source: Path, descriptor: int, offset: int, length: int) -> Part:
    """The hash of a range of a base or a layer: from its stamp, or for a user's own base computed once."""
    with suppress(ImageError):
        for part in parts_in(read_stamp(descriptor)):
            if part[:2] == (offset, length):
                return part
    status = os.fstat(descriptor)
    name = digest(
        [str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns, offset, length]
    )
    path = cache.root / "sums" / f"{name}.json"
    part = Part(
        offset,
        length,
        read_json(path).get("sha256") or hash_range(descriptor, offset, length).sha256,
    )
    with suppress(OSError):
        write_json(cache, path, part._asdict())  # also when known: prune goes by the file's time
    return part
