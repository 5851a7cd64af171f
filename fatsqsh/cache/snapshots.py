"""Snapshots of checkouts, for the builders and jobs that start after the call has ended."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from fatsqsh.cache.layout import Cache, remove, time_limited
from fatsqsh.cache.marks import lease_to_this_job, mark

# A tar archive ends with two empty blocks, which one that was cut short is unlikely to.
_END = bytes(1024)


@time_limited
def find(cache: Cache, key: str) -> Path | None:
    """The snapshot for `key`, safe from prune for the next hour and for this job."""
    slot = cache.snapshot(key)
    if not slot.path.is_file():
        return None
    mark(cache, slot.name)
    lease_to_this_job(cache, slot.name)
    try:
        with open(slot.path, "rb") as file:
            file.seek(-len(_END), os.SEEK_END)
            is_whole = file.read() == _END
    except OSError:
        return None
    if not is_whole:
        return None
    return slot.path


def store(cache: Cache, key: str, batches: Iterable[bytes]) -> None:
    """It takes no lock, since callers with one key write the same bytes.

    The whole may take long, so it is each write that must not exceed the cache's time-out.
    """
    slot = cache.snapshot(key)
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
