"""Snapshots of checkouts, for the builders and jobs that start after the call has ended."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from fatsqsh.cache.directory import Cache, time_limited
from fatsqsh.cache.marks import mark
from fatsqsh.core.files import remove

# A tar archive ends with two empty blocks. A truncated one is unlikely to.
_END = bytes(1024)


@time_limited
def find(cache: Cache, name: str) -> Path | None:
    """The snapshot of that name, safe from prune for the next hour."""
    slot = cache.snapshot(name)
    if not slot.path.is_file():
        return None
    mark(cache, slot.name)
    try:
        with open(slot.path, "rb") as file:
            file.seek(-len(_END), os.SEEK_END)
            is_whole = file.read() == _END
    except OSError:
        return None
    if not is_whole:
        return None
    return slot.path


def store(cache: Cache, name: str, batches: Iterable[bytes]) -> None:
    """Write a snapshot. No lock is needed, since callers with one name write the same files.

    A large snapshot may take long, so the cache's time-out applies to each write separately.
    """
    slot = cache.snapshot(name)
    temporary = cache.with_timeout(lambda: cache.temporary("file"))

    def append(batch: bytes) -> None:
        with open(temporary, "ab") as file:
            file.write(batch)
            file.flush()
            os.fsync(file.fileno())

    def publish() -> None:
        mark(cache, slot.name)
        cache.with_parent(slot.path, lambda: os.rename(temporary, slot.path))

    cache.with_timeout(lambda: os.close(cache.open(temporary)))
    try:
        for batch in batches:
            cache.with_timeout(partial(append, batch))
        cache.with_timeout(publish)
    finally:
        cache.with_timeout(lambda: remove(temporary))


def discard(cache: Cache, name: str) -> None:
    """A snapshot is needed only until its build is published."""
    slot = cache.snapshot(name)
    remove(slot.path)
    remove(cache.mark(slot.name))
