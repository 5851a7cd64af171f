"""An open image: its tables and data blocks."""

from __future__ import annotations

import os
import struct
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.squashfs import records
from fatsqsh.squashfs.codecs import decompress
from fatsqsh.squashfs.superblock import NO_TABLE, ImageError, read_superblock
from fatsqsh.squashfs.tree import XATTR_PREFIXES, Xattrs

# A table of this size holds some five million files. A damaged image must not ask for more memory than that.
LARGEST_TABLE = 256 << 20


class Table(NamedTuple):
    """Consecutive metadata blocks, expanded. A reference is a block's stored offset << 16 | an offset within it."""

    data: bytes
    blocks: dict[int, int]

    def locate(self, reference: int) -> int:
        return self.blocks[reference >> 16] + (reference & 0xFFFF)


class Image:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.superblock = read_superblock(self.descriptor)
        except BaseException:
            os.close(self.descriptor)
            raise

    def __enter__(self) -> Image:
        return self

    def __exit__(self, *_: object) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)

    def _expand(self, data: bytes, limit: int) -> bytes:
        return decompress(self.superblock.compressor, data, limit)

    def read(self, offset: int, length: int) -> bytes:
        if not 0 <= length <= LARGEST_TABLE or offset + length > self.superblock.bytes_used:
            raise ImageError("a table or block lies outside the image")
        return os.pread(self.descriptor, length, offset)

    def data_block(self, start: int, length: int) -> bytes:
        if not length:
            return bytes(self.superblock.block_size)
        stored = self.read(start, length & (records.PLAIN_BLOCK - 1))
        return (
            stored
            if length & records.PLAIN_BLOCK
            else self._expand(stored, self.superblock.block_size)
        )

    def table(self, start: int, end: int) -> Table:
        stored, position = self.read(start, end - start), 0
        data, blocks = bytearray(), {}
        while position < len(stored):
            header = int.from_bytes(stored[position : position + 2], "little")
            block = stored[position + 2 : position + 2 + (header & ~records.PLAIN_METADATA)]
            if not block or len(data) > LARGEST_TABLE:
                raise ImageError("a table is damaged or too large")
            blocks[position] = len(data)
            data += (
                block
                if header & records.PLAIN_METADATA
                else self._expand(block, records.METADATA_BLOCK)
            )
            position += 2 + len(block)
        return Table(bytes(data), blocks)

    def first_block(self, index: int) -> int:
        """Where the table begins whose list of blocks is at `index`. That list follows the table's last block."""
        return int(records.U64.unpack(self.read(index, 8))[0])

    def rows(self, index: int, count: int, row: struct.Struct) -> list[tuple[Any, ...]]:
        data = self.table(self.first_block(index), index).data if count else b""
        return self._rows(data, count, row)

    def _rows(self, data: bytes, count: int, row: struct.Struct) -> list[tuple[Any, ...]]:
        if len(data) != count * row.size or count > self.superblock.bytes_used:
            raise ImageError("a table's size disagrees with the superblock")
        return list(row.iter_unpack(data))

    def ids(self) -> list[int]:
        """Every uid and gid that the image uses."""
        return [
            row[0]
            for row in self.rows(self.superblock.id_table, self.superblock.id_count, records.U32)
        ]

    @cached_property
    def fragments(self) -> list[tuple[int, int]]:
        rows = self.rows(
            self.superblock.fragment_table, self.superblock.fragment_count, records.FRAGMENT
        )
        return [(start, length) for start, length, _ in rows]

    def directory_table(self) -> Table:
        """Nothing records its end but the start of whichever table comes next."""
        block = self.superblock
        indexes = [
            block.id_table,
            block.export_table,
            block.fragment_table if block.fragment_count else NO_TABLE,
        ]
        return self.table(
            block.directory_table, min(self.first_block(i) for i in indexes if i != NO_TABLE)
        )

    def xattr_sets(self) -> list[Xattrs]:
        head = self.superblock.xattr_table
        if head == NO_TABLE:
            return []
        start, count, _ = records.XATTR_TABLE.unpack(self.read(head, records.XATTR_TABLE.size))
        end = self.first_block(head + records.XATTR_TABLE.size)
        pairs, sets = (
            self.table(start, end),
            self._rows(self.table(end, head).data, count, records.XATTR_SET),
        )
        if sum(length for _, length, _ in sets) > len(pairs.data) // 8:
            raise ImageError("its xattr table is damaged")
        values: dict[int, bytes] = {}
        return [
            _xattrs(pairs, pairs.locate(reference), length, values) for reference, length, _ in sets
        ]


def _xattrs(table: Table, position: int, count: int, values: dict[int, bytes]) -> Xattrs:
    def value_at(start: int) -> bytes:
        if start not in values:
            (length,) = records.U32.unpack_from(table.data, start)
            if length > 1 << 16:
                raise ImageError("an xattr is too large")
            values[start] = table.data[start + 4 : start + 4 + length]
        return values[start]

    pairs = []
    for _ in range(count):
        prefix, length = records.XATTR_NAME.unpack_from(table.data, position)
        if prefix & ~records.XATTR_ELSEWHERE >= len(XATTR_PREFIXES) or length > 255:
            raise ImageError("an xattr is of an unknown kind")
        name = table.data[position + 4 : position + 4 + length]
        value = value_at(position + 4 + length)
        position += 8 + length + len(value)
        if prefix & records.XATTR_ELSEWHERE:
            value = value_at(table.locate(records.U64.unpack(value)[0]))
        pairs.append((prefix & ~records.XATTR_ELSEWHERE, name, value))
    return tuple(pairs)
