"""The superblock: the first 96 bytes of an image.

A cache hit reads no other part of the squashfs, so this module imports no decompressor.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

MAGIC = 0x73717368
LAYOUT = struct.Struct("<5I6H8Q")
NO_TABLE = 2**64 - 1
PAGE = 4096

COMPRESSORS = {1: "gzip", 2: "lzma", 3: "lzo", 4: "xz", 5: "lz4", 6: "zstd"}

# The flags. Here and in the rest of the package, "plain" means stored without compression.
PLAIN_INODES = 0x1
PLAIN_DATA = 0x2
PLAIN_FRAGMENTS = 0x8
NO_FRAGMENTS = 0x10
PLAIN_XATTRS = 0x100
NO_XATTRS = 0x200
HAS_COMPRESSOR_OPTIONS = 0x400


class ImageError(Exception):
    """The image is damaged, or uses something that this package does not read."""


class Superblock(NamedTuple):
    magic: int
    inode_count: int
    mkfs_time: int
    block_size: int
    fragment_count: int
    compressor: int
    block_log: int
    flags: int
    id_count: int
    major: int
    minor: int
    root_inode: int
    bytes_used: int
    id_table: int
    xattr_table: int
    inode_table: int
    directory_table: int
    fragment_table: int
    export_table: int


def read_superblock(descriptor: int) -> Superblock:
    """Read the superblock and check it against the file's size, which `unsquashfs -s` does not."""
    data = os.pread(descriptor, LAYOUT.size, 0)
    if len(data) < LAYOUT.size or data[:4] != b"hsqs":
        raise ImageError("it is not a squashfs image")
    block = Superblock(*LAYOUT.unpack(data))
    size = os.fstat(descriptor).st_size
    if (block.major, block.minor) != (4, 0):
        raise ImageError(f"it is of squashfs version {block.major}.{block.minor}, not 4.0")
    if size < block.bytes_used:
        raise ImageError(f"it is cut short: {size} of {block.bytes_used} bytes")
    if not _tables_are_in_order(block) or not _block_size_is_valid(block):
        raise ImageError("its superblock is damaged")
    return block


def _tables_are_in_order(block: Superblock) -> bool:
    if not LAYOUT.size <= block.inode_table < block.directory_table:
        return False
    return block.directory_table <= block.id_table < block.bytes_used


def _block_size_is_valid(block: Superblock) -> bool:
    """A power of two from 4 KiB to 1 MiB."""
    return 12 <= block.block_log <= 20 and block.block_size == 1 << block.block_log


def page_aligned(offset: int) -> int:
    """Rounded up to a whole number of pages."""
    return (offset + PAGE - 1) // PAGE * PAGE
