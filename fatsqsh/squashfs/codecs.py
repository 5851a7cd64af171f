"""The decompressors of squashfs, for single blocks."""

from __future__ import annotations

import lzma
import sys
import zlib
from collections.abc import Callable
from functools import cache

from fatsqsh.squashfs.superblock import COMPRESSORS, ImageError


def decompress(compressor: int, data: bytes, limit: int) -> bytes:
    expand = _expander(compressor)
    try:
        block = expand(data, limit + 1)
    except Exception as error:  # each library has errors of its own
        raise ImageError(f"a compressed block is damaged ({error})") from None
    if not 0 < len(block) <= limit:
        raise ImageError("a compressed block has an impossible size")
    return block


@cache
def _expander(compressor: int) -> Callable[[bytes, int], bytes]:
    match COMPRESSORS.get(compressor):
        case "gzip":
            return lambda data, limit: zlib.decompressobj().decompress(data, limit)
        case "xz":
            return lambda data, limit: lzma.LZMADecompressor(memlimit=1 << 26).decompress(
                data, limit
            )
        case "lzo":
            from lzallright import LZOCompressor

            return LZOCompressor.decompress
        case "lz4":
            from lz4 import block

            return lambda data, limit: block.decompress(data, limit)
        case "zstd":
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd

            return lambda data, limit: zstd.ZstdDecompressor().decompress(data, limit)
        case name:
            raise ImageError(f"its compressor, {name or compressor}, is not supported")
