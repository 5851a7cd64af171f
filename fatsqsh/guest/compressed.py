"""Reads a file as what its first bytes say it is, whatever its name."""

from __future__ import annotations

import importlib
import io
from contextlib import suppress
from typing import IO, Any

COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame


def decompressed(file: IO[bytes]) -> Any:
    head = file.read(6)
    file.seek(0)
    for magic, module in COMPRESSIONS.items():
        if head.startswith(magic):
            return importlib.import_module(module).open(file)
    if not head.startswith(ZSTD_MAGICS):
        return file
    for module in ("compression.zstd", "backports.zstd"):
        with suppress(ImportError):
            return importlib.import_module(module).open(file)
    return io.BufferedReader(SystemZstd(file))


class SystemZstd(io.RawIOBase):
    """Python reads zstd only from 3.14 on, but an image with apt or dnf has the library."""

    def __init__(self, file: IO[bytes]) -> None:
        import ctypes

        class Span(ctypes.Structure):
            _fields_ = (
                ("data", ctypes.c_void_p),
                ("size", ctypes.c_size_t),
                ("position", ctypes.c_size_t),
            )

        self.c, self.span, self.file = ctypes, Span, file
        self.library = ctypes.CDLL("libzstd.so.1")
        self.library.ZSTD_createDStream.restype = ctypes.c_void_p
        self.library.ZSTD_decompressStream.restype = ctypes.c_ssize_t
        self.stream = ctypes.c_void_p(self.library.ZSTD_createDStream())
        self.source, self.chunk, self.mid_frame = Span(), b"", False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        c = self.c
        target = self.span(c.addressof(c.c_char.from_buffer(buffer)), len(buffer), 0)
        while not target.position:
            if self.source.position == self.source.size:
                self.chunk = self.file.read(1 << 17)
                self.source = self.span(
                    c.cast(c.c_char_p(self.chunk), c.c_void_p), len(self.chunk), 0
                )
                if not self.chunk and not self.mid_frame:
                    return 0
            status = self.library.ZSTD_decompressStream(
                self.stream, c.byref(target), c.byref(self.source)
            )
            self.mid_frame = status != 0
            if status < 0 or not (self.chunk or target.position):
                raise EOFError("the zstd stream is damaged or cut short")
        return int(target.position)
