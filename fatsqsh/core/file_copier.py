"""Copies files as they are: with holes, hard links and FIFOs."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

_PIECE_SIZE = 1 << 20
_BLOCK_SIZE = 512  # the unit of st_blocks


class FileCopier:
    """Use one instance for a whole tree, so that hard-linked files stay linked in the copy."""

    def __init__(self) -> None:
        self.copies: dict[tuple[int, int], Path] = {}

    def copy(self, source: Path, target: Path) -> None:
        """`target` must not exist. Directories, sockets and devices are left out."""
        status = source.lstat()
        inode = (status.st_dev, status.st_ino)
        if inode in self.copies:
            with suppress(OSError):  # the two names may be on different file systems
                os.link(self.copies[inode], target, follow_symlinks=False)
                return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(target)
        elif not stat.S_ISREG(status.st_mode):
            return
        elif status.st_blocks * _BLOCK_SIZE < status.st_size:
            _copy_with_holes(source, target, status.st_size)
        else:
            shutil.copyfile(source, target)
        shutil.copystat(source, target, follow_symlinks=False)
        if status.st_nlink > 1:
            self.copies[inode] = target


def _copy_with_holes(source: Path, target: Path, size: int) -> None:
    with open(source, "rb", buffering=0) as original, open(target, "xb") as copy:
        offset = _next_data(original.fileno(), 0, size)
        while offset < size:
            data = os.pread(original.fileno(), _PIECE_SIZE, offset)
            # squashfuse reports no holes, so zeros are skipped wherever they come from.
            copy.seek(offset)
            copy.write(data.rstrip(b"\0"))
            offset = _next_data(original.fileno(), offset + _PIECE_SIZE, size)
        copy.truncate(size)


def _next_data(descriptor: int, offset: int, size: int) -> int:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno == errno.ENXIO:  # only a hole is left
            return size
        return offset  # this file system cannot tell
