"""Moves bytes between files as fast as the file system allows."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from fatsqsh.squashfs.superblock import PAGE, ImageError

CHUNK = 16 << 20
_FICLONERANGE = 0x4020940D
_UNSUPPORTED = (
    errno.EXDEV,
    errno.ENOSYS,
    errno.EOPNOTSUPP,
    errno.EINVAL,
    errno.EPERM,
    errno.ENOTTY,
    errno.ENODEV,
)

# A copy method takes `source, output, start, stop, shift`. It copies what it can of the source's
# bytes from `start` to `stop`, to `shift` bytes further on in the output. It yields the size of
# each piece, and the next method continues where this one stopped.
_CopyMethod = Callable[[int, int, int, int, int], Iterator[int]]


def copy_start(
    source: int, length: int, output: int, offset: int, local: bool = False
) -> Iterator[int]:
    """Copy the first `length` bytes of `source` to `offset` in `output`. Yields each piece's size.

    `local` says that `output` is on a local disk. On a network file system the copy is left to the
    kernel, which may have the server do it.
    """
    methods: list[_CopyMethod] = [_in_kernel, _by_reading]
    if local and mmap.PAGESIZE == PAGE:
        methods = [_clone, _direct, *methods]
    position = 0
    for method in methods:
        try:
            for count in method(source, output, position, length, offset):
                position += count
                yield count
        except OSError as error:
            if error.errno not in _UNSUPPORTED or method is _by_reading:
                raise
    if position < length:
        raise ImageError("it was cut short while being copied")


def reflink(source: int, output: int, length: int, offset: int = 0) -> None:
    fcntl.ioctl(output, _FICLONERANGE, struct.pack("qQQQ", source, 0, length, offset))


def write_all(output: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(output, view, offset)
        view = view[written:]
        offset += written


def _clone(source: int, output: int, start: int, stop: int, shift: int) -> Iterator[int]:
    whole_pages = stop - stop % PAGE
    if not whole_pages:
        return
    with suppress(OSError):  # a real I/O error will recur in the next method
        reflink(source, output, whole_pages, shift)
        yield whole_pages


def _direct(source: int, output: int, start: int, stop: int, shift: int) -> Iterator[int]:
    """Copy with O_DIRECT, from the source's page cache straight to the disk.

    This takes a quarter of the CPU time of a plain copy, and leaves the rest to the installer.
    """
    # O_DIRECT takes only whole pages, and a mapping must not reach past the end of its file.
    stop = min(stop, os.fstat(source).st_size)
    stop -= stop % PAGE
    try:
        direct = os.open(f"/proc/self/fd/{output}", os.O_WRONLY | os.O_DIRECT)
    except OSError:
        return
    try:
        while start < stop and start % PAGE == 0:
            length = min(CHUNK, stop - start)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            with mmap.mmap(source, length, flags, mmap.PROT_READ, offset=start) as piece:
                count = os.pwrite(direct, piece, start + shift)
            start += count
            yield count
    finally:
        os.close(direct)


def _in_kernel(source: int, output: int, start: int, stop: int, shift: int) -> Iterator[int]:
    if not hasattr(os, "copy_file_range"):  # a Python that was built for an old glibc
        return
    while start < stop:
        length = min(4 * CHUNK, stop - start)
        count = os.copy_file_range(source, output, length, start, start + shift)
        if not count:
            return
        # This starts the write-back, which would otherwise wait for the final fsync.
        os.posix_fadvise(output, start + shift, count, os.POSIX_FADV_DONTNEED)
        start += count
        yield count


def _by_reading(source: int, output: int, start: int, stop: int, shift: int) -> Iterator[int]:
    while data := os.pread(source, min(CHUNK, stop - start), start):
        write_all(output, data, start + shift)
        start += len(data)
        yield len(data)
