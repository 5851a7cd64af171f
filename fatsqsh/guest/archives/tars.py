"""Reads a tar archive in one pass."""

from __future__ import annotations

import tarfile
from typing import IO, Iterator, cast

from fatsqsh.guest.archives.compressed import decompressed
from fatsqsh.guest.archives.member import PIECE_SIZE, Kind, Member, Piece

_VOLUME_LABEL = b"V"
_INCREMENTAL_DIRECTORY = b"D"
# GNU tar takes any other type for a file.
_KINDS = {
    tarfile.DIRTYPE: Kind.DIRECTORY,
    _INCREMENTAL_DIRECTORY: Kind.DIRECTORY,
    tarfile.SYMTYPE: Kind.SYMLINK,
    tarfile.LNKTYPE: Kind.HARD_LINK,
    tarfile.FIFOTYPE: Kind.FIFO,
    tarfile.CHRTYPE: Kind.DEVICE,
    tarfile.BLKTYPE: Kind.DEVICE,
}
_MAGIC_FIELD = slice(257, 265)
_PREFIX_FIELD = slice(345, 500)
_LARGEST_HEADER = 4 << 20
_PIECES_AFTER_THE_END = 16


def is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def members(file: IO[bytes]) -> Iterator[Member]:
    # A plain archive starts with a member's name, which can look like any magic number.
    is_plain = is_header(file.read(tarfile.BLOCKSIZE))
    file.seek(0)
    stream = file
    if not is_plain:
        stream = decompressed(file)
    reader = _ForwardReader(stream)
    with tarfile.open(fileobj=cast("IO[bytes]", reader), mode="r:") as archive:
        for header in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            if header.type != _VOLUME_LABEL:
                yield _member(header, reader)
    _require_proper_end(reader, is_plain)


def _require_proper_end(reader: _ForwardReader, is_plain: bool) -> None:
    """tarfile takes a missing or damaged header for the end of the archive, and says nothing."""
    if any(reader.latest):
        raise ValueError("a header is damaged")
    # Some tools write no closing block. Only a compressor can then vouch that nothing is missing.
    if is_plain and not reader.latest:
        raise EOFError("its closing block is missing")
    # The compressor's checksum comes last. Real padding is short, so endless zeros are not read.
    for _ in range(_PIECES_AFTER_THE_END):
        reader.read(PIECE_SIZE)


def _member(header: tarfile.TarInfo, reader: _ForwardReader) -> Member:
    name = _name(header, reader.latest)
    kind = _KINDS.get(header.type, Kind.FILE)
    if kind is Kind.FILE and name.endswith("/"):
        kind = Kind.DIRECTORY
    if header.size < 0:
        raise ValueError("a size is negative")
    pieces = _pieces(header, reader)
    return Member(name, kind, header.mode, header.mtime, header.size, header.linkname, pieces)


def _name(header: tarfile.TarInfo, block: bytes) -> str:
    """`tar --incremental` keeps a time where POSIX has a name's prefix, and tarfile joins it on."""
    time = block[_PREFIX_FIELD].partition(b"\0")[0].decode("ascii", "replace")
    is_gnu = block[_MAGIC_FIELD] == tarfile.GNU_MAGIC
    if is_gnu and time.isdigit() and header.name.startswith(time + "/"):
        return header.name[len(time) + 1 :]
    return header.name


def _pieces(header: tarfile.TarInfo, reader: _ForwardReader) -> Iterator[Piece]:
    """Reads the stream itself, since tarfile would copy each piece again and fill the holes."""
    extents = cast("list[tuple[int, int]] | None", header.sparse)
    if extents is None:
        extents = [(0, header.size)]
    if sum(max(size, 0) for _, size in extents) > header.size:
        raise ValueError("a sparse file has more data than its size")
    reader.seek(header.offset_data)
    for start, size in extents:
        end = start + size
        if not 0 <= start <= end <= header.size:
            raise ValueError("a sparse file has data beyond its end")
        for offset in range(start, end, PIECE_SIZE):
            yield Piece(offset, reader.read_exactly(min(PIECE_SIZE, end - offset)))


class _ForwardReader:
    """Lets tarfile read a stream without its slow buffer, and bounds the memory for a header."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.position = 0
        self.latest = b""  # what the latest read gave

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_HEADER:
            raise ValueError("a header is implausibly large")
        self.latest = self.stream.read(size)
        self.position += len(self.latest)
        return self.latest

    def read_exactly(self, size: int) -> bytes:
        data = self.read(size)
        if len(data) < size:
            raise EOFError("it ends inside a member")
        return data

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        while position != self.position:
            self.read_exactly(min(PIECE_SIZE, position - self.position))
