"""Moves bytes between files as fast as the file system allows."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from fatsqsh.squashfs.superblock import ImageError

CHUNK = 32 << 20
_CANNOT_COPY = (errno.EXDEV, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM)


def copy_range(source: int, output: int, span: range, shift: int, advance: Callable[[int], None]) -> None:
    """Copy the bytes `span` of `source` to `shift` bytes further on in `output`."""
    position, in_kernel = span.start, hasattr(os, "copy_file_range")
    while position < span.stop:
        count = min(CHUNK, span.stop - position)
        if in_kernel:
            try:
                count = os.copy_file_range(source, output, count, position, position + shift)
            except OSError as error:
                if error.errno not in _CANNOT_COPY:
                    raise
                count = 0
            in_kernel = count > 0
        elif data := os.pread(source, min(count, 4 << 20), position):
            write_all(output, data, position + shift)
            count = len(data)
        else:
            raise ImageError("it was cut short while being copied")
        if count:
            # This starts the write-back, which would otherwise wait for the final fsync.
            os.posix_fadvise(output, position + shift, count, os.POSIX_FADV_DONTNEED)
        position += count
        advance(count)


def write_all(output: int, data: bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(output, view, offset)
        view, offset = view[written:], offset + written
