"""Reads an image's tables and data blocks, and picks mksquashfs options that match the image."""

from __future__ import annotations

import lzma
import os
import struct
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import tasks
from fatsqsh.squashfs import records
from fatsqsh.squashfs import superblock as sb
from fatsqsh.squashfs.superblock import COMPRESSORS, NO_TABLE, ImageError, read_superblock
from fatsqsh.squashfs.tree import XATTR_PREFIXES, Xattrs

# A table of this size holds some five million files. A damaged image must not claim more memory.
LARGEST_TABLE = 256 << 20
# The limits of Linux.
_LONGEST_XATTR_NAME = 255
_LARGEST_XATTR = 1 << 16

_XZ_MEMORY = 64 << 20


# These settings are much faster than the defaults, and the same decompressor reads them.
_FAST = {
    "lzo": ["-Xalgorithm", "lzo1x_1_15"],
    "gzip": ["-Xcompression-level", "3"],
    "zstd": ["-Xcompression-level", "3"],
}
LIKE_ENROOT = ["-comp", "lzo", *_FAST["lzo"], "-noD"]


class Table(NamedTuple):
    """Consecutive metadata blocks, expanded.

    The format points into a table by a reference. Its low 16 bits are an offset within an expanded
    block, and the rest say where that block is stored, counting from the table's start.
    """

    data: bytes
    blocks: dict[int, int]  # from where each block is stored to where it begins in `data`

    def locate(self, reference: int) -> int:
        return self.blocks[reference >> 16] + (reference & 0xFFFF)


class Image:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        # Without O_NONBLOCK, a path that names a pipe would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.superblock = read_superblock(self.descriptor)
        except BaseException:
            os.close(self.descriptor)
            raise

    def __enter__(self) -> Image:
        return self

    def __exit__(self, *_: object) -> None:
        descriptor = self.descriptor
        # A thread that is still reading must fail, and not read from a reused descriptor number.
        self.descriptor = -1
        os.close(descriptor)

    def _expand(self, data: bytes, limit: int) -> bytes:
        return decompress(self.superblock.compressor, data, limit)

    def read(self, offset: int, length: int) -> bytes:
        if not 0 <= length <= LARGEST_TABLE or offset + length > self.superblock.bytes_used:
            raise ImageError("a table or block lies outside the image")
        return os.pread(self.descriptor, length, offset)

    def read_number(self, offset: int, layout: struct.Struct) -> int:
        (number,) = layout.unpack(self.read(offset, layout.size))
        return int(number)

    def data_block(self, start: int, length: int) -> bytes:
        """`length` is as the tables store it: 0 for a hole, and with a flag for a plain block."""
        if not length:
            return bytes(self.superblock.block_size)
        stored = self.read(start, length & (records.PLAIN_BLOCK - 1))
        if length & records.PLAIN_BLOCK:
            return stored
        return self._expand(stored, self.superblock.block_size)

    def table(self, start: int, end: int) -> Table:
        stored = self.read(start, end - start)
        data = bytearray()
        blocks = {}
        position = 0
        while position < len(stored):
            body = position + records.U16.size
            header = int.from_bytes(stored[position:body], "little")
            length = header & ~records.PLAIN_METADATA
            block = stored[body : body + length]
            if not block or len(data) > LARGEST_TABLE:
                raise ImageError("a table is damaged or too large")
            blocks[position] = len(data)
            if header & records.PLAIN_METADATA:
                data += block
            else:
                data += self._expand(block, records.METADATA_BLOCK)
            position = body + length
        return Table(bytes(data), blocks)

    def first_block(self, index: int) -> int:
        """Where a table begins, given `index`, the place of the list of its blocks.

        The superblock points at that list, which follows the table's last block.
        """
        return self.read_number(index, records.U64)

    def rows(self, index: int, count: int, row: struct.Struct) -> list[tuple[int, ...]]:
        if not count:
            return []
        table = self.table(self.first_block(index), index)
        return self._rows(table.data, count, row)

    def _rows(self, data: bytes, count: int, row: struct.Struct) -> list[tuple[int, ...]]:
        if len(data) != count * row.size or count > self.superblock.bytes_used:
            raise ImageError("a table's size disagrees with the superblock")
        return list(row.iter_unpack(data))

    def ids(self) -> list[int]:
        """Every uid and gid that the image uses."""
        rows = self.rows(self.superblock.id_table, self.superblock.id_count, records.U32)
        return [number for (number,) in rows]

    @tasks.lazy_property
    def fragments(self) -> list[tuple[int, int]]:
        """The start and length of each block that holds the tails of several files."""
        block = self.superblock
        rows = self.rows(block.fragment_table, block.fragment_count, records.FRAGMENT)
        return [(start, length) for start, length, _ in rows]

    def directory_table(self) -> Table:
        """The directory table. Its end is not recorded, so the next table's start is used."""
        block = self.superblock
        indexes = [block.id_table, block.export_table]
        if block.fragment_count:
            indexes.append(block.fragment_table)
        end = min(self.first_block(index) for index in indexes if index != NO_TABLE)
        return self.table(block.directory_table, end)

    def xattr_sets(self) -> list[Xattrs]:
        """Inodes name their xattrs by an index into this list."""
        # In the image: the pairs of names and values, a row for each set, a head, and the list of
        # the blocks that hold the rows.
        head = self.superblock.xattr_table
        if head == NO_TABLE:
            return []
        head_bytes = self.read(head, records.XATTR_TABLE.size)
        pairs_start, set_count, _ = records.XATTR_TABLE.unpack(head_bytes)
        rows_start = self.first_block(head + records.XATTR_TABLE.size)
        pairs = self.table(pairs_start, rows_start)
        rows = self._rows(self.table(rows_start, head).data, set_count, records.XATTR_SET)
        smallest_pair = records.XATTR_NAME.size + records.U32.size
        if sum(count for _, count, _ in rows) * smallest_pair > len(pairs.data):
            raise ImageError("its xattr table is damaged")
        reader = _XattrReader(pairs)
        return [reader.read_set(reference, count) for reference, count, _ in rows]


class _XattrReader:
    def __init__(self, pairs: Table) -> None:
        self.pairs = pairs
        # Many sets may point at one large value, which must take memory only once.
        self.values: dict[int, bytes] = {}

    def read_set(self, reference: int, count: int) -> Xattrs:
        data = self.pairs.data
        position = self.pairs.locate(reference)
        xattrs = []
        for _ in range(count):
            flagged_prefix, length = records.XATTR_NAME.unpack_from(data, position)
            position += records.XATTR_NAME.size
            prefix = flagged_prefix & ~records.XATTR_ELSEWHERE
            if prefix >= len(XATTR_PREFIXES) or length > _LONGEST_XATTR_NAME:
                raise ImageError("an xattr is of an unknown kind")
            name = data[position : position + length]
            position += length
            value = self.value_at(position)
            position += records.U32.size + len(value)
            if flagged_prefix & records.XATTR_ELSEWHERE:
                (elsewhere,) = records.U64.unpack(value)
                value = self.value_at(self.pairs.locate(elsewhere))
            xattrs.append((prefix, name, value))
        return tuple(xattrs)

    def value_at(self, position: int) -> bytes:
        if position not in self.values:
            (length,) = records.U32.unpack_from(self.pairs.data, position)
            if length > _LARGEST_XATTR:
                raise ImageError("an xattr is too large")
            start = position + records.U32.size
            self.values[position] = self.pairs.data[start : start + length]
        return self.values[position]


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
    """The decompression function. Third-party libraries are imported only when needed."""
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


def options_like(image: Image) -> list[str]:
    block = image.superblock
    name = sb.COMPRESSORS.get(block.compressor)
    if name in (None, "lzma"):  # no kernel mounts lzma
        return LIKE_ENROOT
    options = ["-b", str(block.block_size), "-comp", name, *_FAST.get(name, [])]
    if name == "xz" and block.flags & sb.HAS_COMPRESSOR_OPTIONS:
        # The kernel allocates the dictionary that the image's options name, and refuses a block
        # that needs a larger one.
        options += ["-Xdict-size", str(_xz_dictionary_size(image))]
    if block.flags & sb.PLAIN_DATA:
        options.append("-noD")
    if block.flags & sb.PLAIN_FRAGMENTS:
        options.append("-noF")
    return options


def _xz_dictionary_size(image: Image) -> int:
    """Read the first of the compressor's options, in a metadata block after the superblock."""
    return image.read_number(sb.LAYOUT.size + records.U16.size, records.U32)
