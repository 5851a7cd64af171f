"""Reads the members of a tar or zip archive, detecting the compression from the first bytes.

An image's Python may lack a compression module, so each module is imported only when needed.
"""

from __future__ import annotations

import calendar
import importlib
import io
import os
import stat
import tarfile
import zipfile
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import IO, Any, Iterable, Iterator, NamedTuple, cast

from fatsqsh.portable.errors import Cause, InstallError

PIECE_SIZE = 1 << 20

_VOLUME_LABEL = b"V"
_INCREMENTAL_DIRECTORY = b"D"
_MAGIC_FIELD = slice(257, 265)
_PREFIX_FIELD = slice(345, 500)
_LARGEST_HEADER = 4 << 20
_PIECES_AFTER_THE_END = 16

ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # the second starts an empty archive
_UNIX = 3
_UTF8_FLAG = 0x800

_GZIP_MAGIC = b"\x1f\x8b"
_BZIP2_MAGIC = b"BZh"
_XZ_MAGIC = b"\xfd7zXZ\0"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_CHUNK_SIZE = 1 << 17


class MemberKind(Enum):
    FILE = auto()
    DIRECTORY = auto()
    SYMLINK = auto()
    HARD_LINK = auto()
    FIFO = auto()
    DEVICE = auto()


class Piece(NamedTuple):
    """Part of a file's content. Ranges that no piece covers are holes."""

    offset: int
    data: bytes


class Member(NamedTuple):
    name: str
    kind: MemberKind
    mode: int
    mtime: float
    size: int
    target: str  # of a link
    pieces: Iterable[Piece]  # readable once, and only before the next member is read

    def refusal(self, why: str) -> InstallError:
        name = self.name
        if len(name) > 200:
            name = name[:200] + "..."
        message = f"the tarball is refused: its member {name!r} {why}; pack it without that"
        return InstallError(Cause.TARBALL, message)


# Like GNU tar, we treat any type not listed here as a regular file.
_TAR_KINDS = {
    tarfile.DIRTYPE: MemberKind.DIRECTORY,
    _INCREMENTAL_DIRECTORY: MemberKind.DIRECTORY,
    tarfile.SYMTYPE: MemberKind.SYMLINK,
    tarfile.LNKTYPE: MemberKind.HARD_LINK,
    tarfile.FIFOTYPE: MemberKind.FIFO,
    tarfile.CHRTYPE: MemberKind.DEVICE,
    tarfile.BLKTYPE: MemberKind.DEVICE,
}


def is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def tar_members(file: IO[bytes]) -> Iterator[Member]:
    # A plain archive starts with a member's name, which can look like any magic number.
    is_plain = is_tar_header(file.read(tarfile.BLOCKSIZE))
    file.seek(0)
    stream = file
    if not is_plain:
        stream = decompressed(file)
    reader = _ForwardReader(stream)
    with tarfile.open(fileobj=cast("IO[bytes]", reader), mode="r:") as archive:
        for header in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            if header.type != _VOLUME_LABEL:
                yield _tar_member(header, reader)
    _require_proper_end(reader, is_plain)


def _require_proper_end(reader: _ForwardReader, is_plain: bool) -> None:
    """tarfile silently treats a missing or damaged header as the end of the archive."""
    if any(reader.latest):
        raise ValueError("a header is damaged")
    # Some tools omit the closing block. Without it, only compression can reveal a truncation.
    if is_plain and not reader.latest:
        raise EOFError("its closing block is missing")
    # Read on to the compressor's checksum, but not through endless zeros: real padding is short.
    for _ in range(_PIECES_AFTER_THE_END):
        reader.read(PIECE_SIZE)


def _tar_member(header: tarfile.TarInfo, reader: _ForwardReader) -> Member:
    name = _tar_name(header, reader.latest)
    kind = _TAR_KINDS.get(header.type, MemberKind.FILE)
    if kind is MemberKind.FILE and name.endswith("/"):
        kind = MemberKind.DIRECTORY
    if header.size < 0:
        raise ValueError("a size is negative")
    pieces = _tar_pieces(header, reader)
    return Member(name, kind, header.mode, header.mtime, header.size, header.linkname, pieces)


def _tar_name(header: tarfile.TarInfo, block: bytes) -> str:
    """Strip the time that `tar --incremental` stores in the name prefix, which tarfile prepends."""
    time = block[_PREFIX_FIELD].partition(b"\0")[0].decode("ascii", "replace")
    is_gnu = block[_MAGIC_FIELD] == tarfile.GNU_MAGIC
    if is_gnu and time.isdigit() and header.name.startswith(time + "/"):
        return header.name[len(time) + 1 :]
    return header.name


def _tar_pieces(header: tarfile.TarInfo, reader: _ForwardReader) -> Iterator[Piece]:
    """Reads the stream directly, since tarfile would copy each piece again and fill the holes."""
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
        self.latest = b""  # the result of the last read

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


_ZIP_KINDS = {
    stat.S_IFDIR: MemberKind.DIRECTORY,
    stat.S_IFLNK: MemberKind.SYMLINK,
    stat.S_IFCHR: MemberKind.DEVICE,
    stat.S_IFBLK: MemberKind.DEVICE,
}


def zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for entry in archive.infolist():
        name = _zip_name(entry)
        mode = entry.external_attr >> 16
        kind = _ZIP_KINDS.get(stat.S_IFMT(mode), MemberKind.FILE)
        if name.endswith("/"):
            kind = MemberKind.DIRECTORY
        target = ""
        if kind is MemberKind.SYMLINK:
            with archive.open(entry) as file:
                target = os.fsdecode(file.read(PIECE_SIZE))
        pieces = _zip_pieces(archive, entry)
        yield Member(
            name,
            kind,
            mode or _default_mode(kind),
            _zip_time(entry),
            entry.file_size,
            target,
            pieces,
        )


def _default_mode(kind: MemberKind) -> int:
    """The mode for a zip entry made on a system without Unix modes."""
    if kind is MemberKind.DIRECTORY:
        return 0o755
    return 0o644


def _zip_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if entry.create_system != _UNIX:
        return name.replace("\\", "/")
    if entry.flag_bits & _UTF8_FLAG:
        return name
    # Unix zip stores a name's raw bytes, which zipfile has wrongly decoded as a DOS code page.
    try:
        return os.fsdecode(name.encode("cp437"))
    except UnicodeEncodeError:  # a newer zipfile has found the name in an extra field
        return name


def _zip_time(entry: zipfile.ZipInfo) -> int:
    """A zip names no time zone. UTC gives the same time on the host and in a container."""
    try:
        return calendar.timegm(entry.date_time)
    except ValueError:  # some tools leave the date at zero
        return 0


def _zip_pieces(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[Piece]:
    with archive.open(entry) as file:
        for offset in range(0, entry.file_size, PIECE_SIZE):
            yield Piece(offset, file.read(PIECE_SIZE))
        if file.tell() != entry.file_size:
            raise EOFError("it ends inside a member")


def decompressed(file: IO[bytes]) -> IO[bytes]:
    head = file.read(len(_XZ_MAGIC))
    file.seek(0)
    if head.startswith(_GZIP_MAGIC):
        with suppress(ImportError):  # zlib-ng is twice as fast, and a builder has it
            return _open_with("zlib_ng.gzip_ng", file)
        return _open_with("gzip", file)
    if head.startswith(_BZIP2_MAGIC):
        return _open_with("bz2", file)
    if head == _XZ_MAGIC:
        return io.BufferedReader(_PaddedXz(file))
    if head.startswith(_ZSTD_MAGICS):
        for module in ("compression.zstd", "backports.zstd"):
            with suppress(ImportError):
                return _open_with(module, file)
        return io.BufferedReader(_SystemZstd(file))
    return file


def _open_with(module: str, file: IO[bytes]) -> IO[bytes]:
    return cast("IO[bytes]", importlib.import_module(module).open(file))


class _PaddedXz(io.RawIOBase):
    """The xz format allows zeros after each stream, which `lzma.open` takes for damage."""

    def __init__(self, file: IO[bytes]) -> None:
        import lzma

        self.file = file
        self.new_stream = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
        self.stream = self.new_stream()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            chunk = b""
            if self.stream.eof:
                chunk = self._after_padding()
                if not chunk:
                    return 0
                self.stream = self.new_stream()
            elif self.stream.needs_input:
                chunk = self.file.read(_CHUNK_SIZE)
                if not chunk:
                    raise EOFError("the xz stream is cut short")
            data = self.stream.decompress(chunk, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _after_padding(self) -> bytes:
        rest = self.stream.unused_data.lstrip(b"\0")
        while not rest:
            chunk = self.file.read(_CHUNK_SIZE)
            if not chunk:
                break
            rest = chunk.lstrip(b"\0")
        return rest


class _SystemZstd(io.RawIOBase):
    """Python reads zstd only from 3.14 on, but an image with apt or dnf has the library."""

    def __init__(self, file: IO[bytes]) -> None:
        import ctypes

        class Span(ctypes.Structure):
            """The layout of both ZSTD_inBuffer and ZSTD_outBuffer."""

            _fields_ = (
                ("data", ctypes.c_void_p),
                ("size", ctypes.c_size_t),
                ("position", ctypes.c_size_t),
            )

        self.ctypes = ctypes
        self.span = Span
        self.file = file
        self.library = ctypes.CDLL("libzstd.so.1")
        self.library.ZSTD_createDStream.restype = ctypes.c_void_p
        self.library.ZSTD_decompressStream.restype = ctypes.c_ssize_t
        self.stream = ctypes.c_void_p(self.library.ZSTD_createDStream())
        self.source = Span()
        self.chunk = b""  # keeps alive the bytes that `source` points to
        self.is_mid_frame = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ctypes = self.ctypes
        target = self.span(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer), 0)
        while not target.position:
            if self.source.position == self.source.size:
                self._read_chunk()
                if not self.chunk and not self.is_mid_frame:
                    return 0
            status = self.library.ZSTD_decompressStream(
                self.stream, ctypes.byref(target), ctypes.byref(self.source)
            )
            self.is_mid_frame = status != 0
            if status < 0 or not (self.chunk or target.position):
                raise EOFError("the zstd stream is damaged or cut short")
        return int(target.position)

    def _read_chunk(self) -> None:
        ctypes = self.ctypes
        self.chunk = self.file.read(_CHUNK_SIZE)
        address = ctypes.cast(ctypes.c_char_p(self.chunk), ctypes.c_void_p)
        self.source = self.span(address, len(self.chunk), 0)
