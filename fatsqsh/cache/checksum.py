"""An image's checksum: a SHA-256 for each of a few consecutive ranges.

A graft is mostly its base. With ranges, the base is hashed once for all the images that are made
from it. That hash is taken from the base itself, so `verify --deep` also finds a faulty copy.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from fatsqsh.cache.directory import Cache, read_json, write_record
from fatsqsh.cache.entry import NewerFormat, read_stamp
from fatsqsh.cache.layout import Area
from fatsqsh.core import allocation, tasks
from fatsqsh.core.manifest import Part
from fatsqsh.core.records import from_json
from fatsqsh.core.request import digest
from fatsqsh.core.units import MIB
from fatsqsh.squashfs.superblock import LAYOUT, ImageError, Superblock, page_aligned

_MOST_PARTS = 16
_SMALLEST_PART = 16 * MIB


def hash_range(descriptor: int, offset: int, length: int) -> Part:
    sha256 = hashlib.sha256()
    buffer = memoryview(bytearray(MIB))
    position = offset
    end = offset + length
    while count := os.preadv(descriptor, [buffer[: end - position]], position):
        tasks.checkpoint()
        sha256.update(buffer[:count])
        position += count
    return Part(offset, length, sha256.hexdigest())


def hash_in_parallel(descriptor: int, offset: int, length: int) -> list[Part]:
    """Hash a range in one part per core. Not for data that a graft looks up with `remembered`."""
    count = min(allocation.cpus(), _MOST_PARTS)
    size = max(_SMALLEST_PART, length // count + 1)
    end = offset + length
    with ExitStack() as running:
        hashers = []
        for start in range(offset, end, size):
            work = partial(hash_range, descriptor, start, min(size, end - start))
            hashers.append(running.enter_context(tasks.Task(work)))
        return [hasher.result() for hasher in hashers]


def complete(descriptor: int, superblock: Superblock, known: Sequence[Part]) -> list[Part]:
    """The checksum of a whole squashfs: the `known` parts, and one for each gap around them."""
    if not known:
        # Give the data blocks a part of their own: that is the range which a graft copies.
        data_length = page_aligned(superblock.inode_table) - LAYOUT.size
        known = [hash_range(descriptor, LAYOUT.size, data_length)]
    parts = []
    position = 0
    for part in sorted(known):
        if part.offset > position:
            parts.append(hash_range(descriptor, position, part.offset - position))
        parts.append(part)
        position = part.offset + part.length
    end = page_aligned(superblock.bytes_used)
    if end > position:
        parts.append(hash_range(descriptor, position, end - position))
    return parts


def remembered(cache: Cache, source: Path, descriptor: int, offset: int, length: int) -> Part:
    """The hash of a range of a base or a layer.

    A cached image has the hash in its stamp. A user's own base is hashed once, and the hash stored.
    """
    with suppress(ImageError, NewerFormat):
        for part in read_stamp(descriptor).checksum:
            if part.offset == offset and part.length == length:
                return part
    status = os.fstat(descriptor)
    version = [str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    path = cache.record(Area.SUMS, digest([*version, offset, length]))
    if known := from_json(Part, read_json(path)):
        part = Part(offset, length, known.sha256)
    else:
        part = hash_range(descriptor, offset, length)
    # Rewrite a known hash too, because prune takes the file's time for its last use.
    with suppress(OSError):
        write_record(cache, path, part)
    return part
