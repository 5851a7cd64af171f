"""Reads a file as what its first bytes say it is, whatever its name.

An image's Python may have been built without a compressor, so each is imported only when needed.
"""

from __future__ import annotations

import importlib
import io
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast

_GZIP_MAGIC = b"\x1f\x8b"
_BZIP2_MAGIC = b"BZh"
_XZ_MAGIC = b"\xfd7zXZ\0"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_CHUNK_SIZE = 1 << 17


def decompressed(file: IO[bytes]) -> IO[bytes]:
    head = file.read(len(_XZ_MAGIC))
    file.seek(0)
    if head.startswith(_GZIP_MAGIC):
        with suppress(ImportError):  # a builder has it, and it is twice as fast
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
