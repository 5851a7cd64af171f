"""The decompressors of squashfs, for single blocks."""

from __future__ import annotations

import lzma
import sys
import zlib
from collections.abc import Callable
from typing import NamedTuple

from fatsqsh.squashfs.superblock import COMPRESSORS, ImageError


class Codec(NamedTuple):
    expand: Callable[[bytes, int], bytes]

    def decompress(self, data: bytes, limit: int) -> bytes:
        try:
            block = self.expand(data, limit + 1)
        except Exception as error:  # each library has errors of its own
            raise ImageError(f"a compressed block is damaged ({error})") from None
        if not 0 < len(block) <= limit:
            raise ImageError("a compressed block has an impossible size")
        return block


def codec_for(compressor: int) -> Codec:
    match COMPRESSORS.get(compressor):
        case "gzip":
            return Codec(lambda data, limit: zlib.decompressobj().decompress(data, limit))
        case "xz":
            return Codec(lambda data, limit: lzma.LZMADecompressor(memlimit=1 << 26).decompress(data, limit))
        case "lzo":
            from lzallright import LZOCompressor

            return Codec(LZOCompressor.decompress)
        case "lz4":
            from lz4 import block

            return Codec(block.decompress)
        case "zstd":
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd

            return Codec(lambda data, limit: zstd.ZstdDecompressor().decompress(data, limit))
        case name:
            raise ImageError(f"its compressor, {name or compressor}, is not supported")
