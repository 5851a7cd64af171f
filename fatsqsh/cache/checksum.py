"""An image's checksum: a SHA-256 for each of a few consecutive ranges.

A graft is mostly its base. With ranges, the base is hashed once for all the images that are made from it, and because
the hash is of the source, `verify --deep` also finds a copy that went wrong.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh import tasks
from fatsqsh.cache.files import read_json, write_json
from fatsqsh.cache.layout import Cache
from fatsqsh.key import digest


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


def complete(descriptor: int, known: Iterable[Part]) -> list[Part]:
    """`known`, and parts for the rest of the file."""
    parts, position = [], 0
    for part in [*sorted(known), Part(os.fstat(descriptor).st_size, 0, "")]:
        if part.offset > position:
            parts.append(hash_range(descriptor, position, part.offset - position))
        parts.append(part)
        position = part.offset + part.length
    return parts[:-1]


def memo_path(cache: Cache, source: Path, status: os.stat_result) -> Path:
    name = digest([str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return cache.root / "sums" / f"{name}.json"


def remembered(cache: Cache, source: Path, descriptor: int, offset: int, length: int) -> Part:
    """The hash of a range of a base or a layer, computed once."""
    path = memo_path(cache, source, os.fstat(descriptor))
    memo = read_json(path)
    known = (memo.get("offset"), memo.get("length")) == (offset, length) and "sha256" in memo
    part = Part(offset, length, memo["sha256"]) if known else hash_range(descriptor, offset, length)
    with suppress(OSError):
        write_json(cache, path, part._asdict())  # also when known: prune goes by the file's time
    return part
