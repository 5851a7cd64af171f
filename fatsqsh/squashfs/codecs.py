"""The decompressors of squashfs, for single blocks."""

from __future__ import annotations

import lzma
import sys
import zlib
from collections.abc import Callable
from functools import cache

from fatsqsh.squashfs.superblock import COMPRESSORS, ImageError

_XZ_MEMORY = 64 << 20


def decompress(compressor: int, data: bytes, limit: int) -> bytes:
    """Expand a block that may hold `limit` bytes at most."""
    expand = _expander(compressor)
    try:
        # One byte more is asked for, so that a block that is too large shows itself.
        block = expand(data, limit + 1)
    except Exception as error:  # each library has errors of its own
        raise ImageError(f"a compressed block is damaged ({error})") from None
    if not 0 < len(block) <= limit:
        raise ImageError("a compressed block has an impossible size")
    return block


@cache
def _expander(compressor: int) -> Callable[[bytes, int], bytes]:
    """Third-party libraries are imported only for an image that needs them."""
    match COMPRESSORS.get(compressor):
        case "gzip":
            return lambda data, limit: zlib.decompressobj().decompress(data, limit)
        case "xz":
            return _expand_xz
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


def _expand_xz(data: bytes, limit: int) -> bytes:
    return lzma.LZMADecompressor(memlimit=_XZ_MEMORY).decompress(data, limit)
