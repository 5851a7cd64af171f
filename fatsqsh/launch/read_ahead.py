"""Reads ahead what earlier jobs read of an image, and records what this job reads besides.

On shared storage, a cold import waits for thousands of small reads, one after the other. Here they
become large parallel reads into the page cache. What a job has read is what `mincore` shows in the
page cache now and did not show at its start. The kernel tells that only to a file's owner and to
those who may write it, so the jobs of other users read ahead and record nothing.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache, read_json, replace_file
from fatsqsh.cache.entry import file_id
from fatsqsh.cache.layout import Area
from fatsqsh.core import tasks
from fatsqsh.core.request import digest
from fatsqsh.core.units import MIB
from fatsqsh.squashfs.superblock import read_superblock

_BLOCK = 128 << 10  # bytes. Records count in these blocks, whatever the image's own are
_BLOCKS_IN_A_READ = MIB // _BLOCK
_MOST_BLOCKS = 1024 * MIB // _BLOCK  # in one image's record
_READERS = 16
# When to record. A job is often killed, and what it reads first matters most.
_RECORDING_SECONDS = (3, 10, 30, 90, 300)


@contextmanager
def reading_ahead(cache: Cache, images: Sequence[Path]) -> Iterator[None]:
    """All of it happens in the background, so a cache that hangs or fails does not stop the job."""
    with tasks.Task(lambda: _follow_job(cache, images), grace=2):
        yield


def _follow_job(cache: Cache, paths: Sequence[Path]) -> None:
    started = time.monotonic()
    with ExitStack() as opened:
        images = [
            _Image(cache, opened.enter_context(open(path, "rb")).fileno()) for path in paths[::-1]
        ]
        reads = [(image, run) for image in images for run in _runs(image.tables - image.cached)]
        for image in images:
            reads += [(image, run) for run in _runs(image.recorded - image.tables - image.cached)]
        pending = iter(reads)

        def read() -> None:
            for image, run in pending:
                tasks.checkpoint()
                # sendfile would save the copy, but asks the storage for only 64 KiB at a time.
                os.pread(image.descriptor, len(run) * _BLOCK, run.start * _BLOCK)

        for _ in reads[:_READERS]:
            opened.enter_context(tasks.Task(read, grace=0.1))
        for seconds in _RECORDING_SECONDS:
            try:
                tasks.sleep(max(0, started + seconds - time.monotonic()))
            finally:  # also when the job ends
                for image in images:
                    image.record(cache)


class _Image:
    """Which blocks of one image to read. Each attribute that is a set holds block numbers."""

    def __init__(self, cache: Cache, descriptor: int) -> None:
        self.descriptor = descriptor
        status = os.fstat(descriptor)
        # Without this the kernel would read past each range, and the record would grow by that.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._is_ours = status.st_uid == os.geteuid()
        self.cached = _cached_blocks(descriptor) if self._is_ours else set()
        superblock = read_superblock(descriptor)
        self.tables = set(_blocks_of(superblock.inode_table, superblock.bytes_used))
        self._record = cache.record(Area.READ_AHEAD, digest(file_id(status)))
        self.recorded = _read_record(self._record, _blocks_of(0, status.st_size))

    def record(self, cache: Cache) -> None:
        if not self._is_ours:
            return
        new = _cached_blocks(self.descriptor) - self.cached - self.tables - self.recorded
        blocks = self.recorded.union(sorted(new)[: _MOST_BLOCKS - len(self.recorded)])
        if len(blocks) <= len(self.recorded) * 1.02:
            return
        self.recorded = blocks
        with suppress(OSError):
            replace_file(cache, self._record, json.dumps({"blocks": sorted(blocks)}).encode())


def _read_record(path: Path, all_blocks: range) -> set[int]:
    blocks = read_json(path).get("blocks")
    if not isinstance(blocks, list):
        return set()
    return {one for one in blocks[:_MOST_BLOCKS] if isinstance(one, int) and one in all_blocks}


def _cached_blocks(descriptor: int) -> set[int]:
    """The blocks of which a page is in the page cache."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    size = ctypes.c_size_t(os.fstat(descriptor).st_size)
    pages = ctypes.create_string_buffer(-(-size.value // mmap.PAGESIZE))
    start = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    libc.mincore(ctypes.c_void_p(start), size, pages)  # if either call fails, no page is marked
    libc.munmap(ctypes.c_void_p(start), size)
    blocks: set[int] = set()
    for run in re.finditer(b"\1+", pages.raw):
        blocks.update(_blocks_of(run.start() * mmap.PAGESIZE, run.end() * mmap.PAGESIZE))
    return blocks


def _blocks_of(start: int, end: int) -> range:
    return range(start // _BLOCK, -(-end // _BLOCK))


def _runs(blocks: Iterable[int]) -> list[range]:
    """Neighbouring blocks, joined into reads."""
    runs: list[range] = []
    for block in sorted(blocks):
        if runs and runs[-1].stop == block and len(runs[-1]) < _BLOCKS_IN_A_READ:
            runs[-1] = range(runs[-1].start, block + 1)
        else:
            runs.append(range(block, block + 1))
    return runs
