"""Reads a zip archive, with the modes and links that Unix tools record in one."""

from __future__ import annotations

import calendar
import os
import stat
import zipfile
from typing import Iterator

from fatsqsh.guest.archives.member import PIECE_SIZE, Kind, Member, Piece

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # the second starts an empty archive
_UNIX = 3
_UTF8_FLAG = 0x800
_KINDS = {
    stat.S_IFDIR: Kind.DIRECTORY,
    stat.S_IFLNK: Kind.SYMLINK,
    stat.S_IFCHR: Kind.DEVICE,
    stat.S_IFBLK: Kind.DEVICE,
}


def members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for entry in archive.infolist():
        name = _name(entry)
        mode = entry.external_attr >> 16
        kind = _KINDS.get(stat.S_IFMT(mode), Kind.FILE)
        if name.endswith("/"):
            kind = Kind.DIRECTORY
        target = ""
        if kind is Kind.SYMLINK:
            with archive.open(entry) as file:
                target = os.fsdecode(file.read(PIECE_SIZE))
        pieces = _pieces(archive, entry)
        yield Member(
            name, kind, mode or _usual(kind), _time(entry), entry.file_size, target, pieces
        )


def _usual(kind: Kind) -> int:
    """The mode of an entry from a system that has none."""
    if kind is Kind.DIRECTORY:
        return 0o755
    return 0o644


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if entry.create_system != _UNIX:
        return name.replace("\\", "/")
    if entry.flag_bits & _UTF8_FLAG:
        return name
    # zip stores a name's bytes as they are, and zipfile has taken them for a DOS code page.
    try:
        return os.fsdecode(name.encode("cp437"))
    except UnicodeEncodeError:  # a newer zipfile has found the name in an extra field
        return name


def _time(entry: zipfile.ZipInfo) -> int:
    """A zip names no time zone. UTC gives the same time on the host and in a container."""
    try:
        return calendar.timegm(entry.date_time)
    except ValueError:  # some tools leave the date at zero
        return 0


def _pieces(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[Piece]:
    with archive.open(entry) as file:
        for offset in range(0, entry.file_size, PIECE_SIZE):
            yield Piece(offset, file.read(PIECE_SIZE))
        if file.tell() != entry.file_size:
            raise EOFError("it ends inside a member")
