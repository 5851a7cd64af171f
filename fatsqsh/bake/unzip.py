"""Unzips files on all cores, with the modes that pip gives them.

zlib-ng inflates twice as fast as zlib. zipfile cannot be told to use it, so it only lists members.
"""

from __future__ import annotations

import os
import stat
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipInfo

from zlib_ng import zlib_ng

from fatsqsh.support import allocation, tasks
from fatsqsh.support.units import MIB

# Of the header before each member's data: its signature, and the lengths of what follows it.
_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
_READ_SIZE = MIB // 16
_LARGEST_PIECE = MIB
_MOST_THREADS = 16  # each holds a few pieces in memory


def unzip(archive: Path, members: Sequence[ZipInfo], directory: Path) -> None:
    """Fill the new `directory`. The members are files, whose names the caller has checked."""
    _make_directories(directory, members)
    # The largest first, since it may keep one core busy until the end.
    waiting = deque(sorted(members, key=lambda member: member.file_size, reverse=True))
    threads = min(allocation.cpus(), _MOST_THREADS)
    with open(archive, "rb") as file, ExitStack() as running:
        work = partial(_unzip_waiting, file.fileno(), waiting, directory)
        workers = [running.enter_context(tasks.Task(work)) for _ in range(threads)]
        for worker in workers:
            worker.result()


def _make_directories(top: Path, members: Sequence[ZipInfo]) -> None:
    top.mkdir()
    for name in {os.path.dirname(member.filename) for member in members}:
        tasks.checkpoint()
        os.makedirs(top / name, exist_ok=True)
    for directory, _, _ in os.walk(top):
        os.chmod(directory, 0o755)  # whatever the caller's umask


def _unzip_waiting(archive: int, waiting: deque[ZipInfo], directory: Path) -> None:
    while True:
        try:
            member = waiting.popleft()
        except IndexError:
            return
        _write(archive, member, f"{directory}/{member.filename}")


def _write(archive: int, member: ZipInfo, path: str) -> None:
    crc = 0
    size = 0
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), _mode(member))
        for piece in _content(archive, member):
            tasks.checkpoint()
            crc = zlib_ng.crc32(piece, crc)
            size += file.write(piece)
            if size > member.file_size:
                break
    if crc != member.CRC or size != member.file_size:
        raise BadZipFile(f"{member.filename!r} is damaged")


def _mode(member: ZipInfo) -> int:
    attributes = member.external_attr >> 16
    if stat.S_ISREG(attributes) and attributes & 0o111:
        return 0o755
    return 0o644


def _content(archive: int, member: ZipInfo) -> Iterator[bytes]:
    if member.compress_type == ZIP_STORED:
        yield from _stored_bytes(archive, member)
        return
    if member.compress_type != ZIP_DEFLATED:
        raise BadZipFile(f"{member.filename!r} is neither stored nor deflated")
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    for data in _stored_bytes(archive, member):
        while data and not inflater.eof:
            yield inflater.decompress(data, _LARGEST_PIECE)
            data = inflater.unconsumed_tail
    yield inflater.flush()


def _stored_bytes(archive: int, member: ZipInfo) -> Iterator[bytes]:
    name = member.orig_filename.encode()
    head = os.pread(archive, _HEADER.size + len(name), member.header_offset)
    signature, name_length, extra_length = _HEADER.unpack_from(head)
    if (signature, name_length, head[_HEADER.size :]) != (_SIGNATURE, len(name), name):
        raise BadZipFile(f"{member.filename!r} is not where the table of contents says")
    start = member.header_offset + len(head) + extra_length
    end = start + member.compress_size
    for offset in range(start, end, _READ_SIZE):
        data = os.pread(archive, min(_READ_SIZE, end - offset), offset)
        if not data:
            return
        yield data
