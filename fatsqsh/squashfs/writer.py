"""Writes the tables of a tree whose data blocks are already in place.

The tables are not compressed, which the format allows for any block. squashfuse caches only a few
blocks and would expand them again and again, so a few more megabytes buy every container a faster
start.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import NamedTuple

from fatsqsh.squashfs import records
from fatsqsh.squashfs import superblock as sb
from fatsqsh.squashfs.tree import (
    DIRECTORY,
    EXTENDED,
    FILE,
    NO_INDEX,
    SYMLINK,
    XATTR_PREFIXES,
    Node,
    Xattrs,
)

_UNWRITTEN = -1  # as a node's reference
_LARGEST_U16 = 0xFFFF
_LARGEST_U32 = 0xFFFFFFFF


def make_tables(
    root: Node, fragments: list[tuple[int, int]], start: int, base: sb.Superblock
) -> tuple[sb.Superblock, bytes]:
    """The superblock, and the bytes that belong at `start`.

    The block size, the compressor and its options are those of `base`.
    """
    tree = _TreeWriter()
    tree.write(root)

    # The kernel and unsquashfs insist on this order, with no gaps.
    tables = _Tables(start)
    inode_table = tables.append(tree.inodes.close())
    directory_table = tables.append(tree.listings.close())
    fragment_table = tables.append_rows([records.FRAGMENT.pack(*place, 0) for place in fragments])
    export_table = sb.NO_TABLE
    if base.export_table != sb.NO_TABLE:
        export_table = tables.append_rows([records.U64.pack(node.reference) for node in tree.nodes])
    id_table = tables.append_rows([records.U32.pack(number) for number in tree.ids])
    xattr_table = sb.NO_TABLE
    if tree.xattrs:
        xattr_table = tables.append_xattrs(tree.xattrs)

    flags = base.flags | sb.PLAIN_INODES | sb.PLAIN_XATTRS
    if tree.xattrs:
        flags &= ~sb.NO_XATTRS
    if fragments:
        flags &= ~sb.NO_FRAGMENTS
    superblock = base._replace(
        inode_count=len(tree.nodes),
        mkfs_time=int(time.time()),
        fragment_count=len(fragments),
        flags=flags,
        id_count=len(tree.ids),
        root_inode=root.reference,
        bytes_used=start + len(tables.data),
        id_table=id_table,
        xattr_table=xattr_table,
        inode_table=inode_table,
        directory_table=directory_table,
        fragment_table=fragment_table,
        export_table=export_table,
    )
    return superblock, bytes(tables.data)


class _Tables:
    """The end of an image. Each method returns the offset that the superblock is to record."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.data = bytearray()

    def append(self, data: bytes | bytearray) -> int:
        offset = self.start + len(self.data)
        self.data += data
        return offset

    def append_rows(self, rows: list[bytes], head: bytes = b"") -> int:
        """Append the rows, and then `head` and the list of the blocks that hold them."""
        table = _Stream()
        table.write(b"".join(rows))
        first = self.append(table.close())
        blocks = b"".join(records.U64.pack(first + block) for block in table.starts)
        return self.append(head + blocks)

    def append_xattrs(self, sets: Collection[Xattrs]) -> int:
        pairs = _Stream()
        rows = [_write_xattrs(pairs, xattrs) for xattrs in sets]
        pairs_start = self.append(pairs.close())
        return self.append_rows(rows, head=records.XATTR_TABLE.pack(pairs_start, len(rows), 0))


class _Stream:
    """Cuts what is written into metadata blocks."""

    def __init__(self) -> None:
        self.stored = bytearray()  # the finished blocks, each after its header
        self.pending = bytearray()
        self.starts: list[int] = []

    def write(self, data: bytes) -> int:
        """Returns the reference to `data`."""
        reference = len(self.stored) << 16 | len(self.pending)
        self.pending += data
        while len(self.pending) >= records.METADATA_BLOCK:
            self.flush()
        return reference

    def flush(self) -> None:
        block = bytes(self.pending[: records.METADATA_BLOCK])
        del self.pending[: records.METADATA_BLOCK]
        self.starts.append(len(self.stored))
        self.stored += records.U16.pack(len(block) | records.PLAIN_METADATA) + block

    def close(self) -> bytearray:
        if self.pending:
            self.flush()
        return self.stored


class _TreeWriter:
    def __init__(self) -> None:
        self.inodes = _Stream()
        self.listings = _Stream()
        self.nodes: list[Node] = []  # in the order of their numbers
        # Inodes name their owners and xattrs by an index, given in the order of first use.
        self.ids: dict[int, int] = {}
        self.xattrs: dict[Xattrs, int] = {}

    def write(self, root: Node) -> None:
        self.count(root)
        directories = [(root, 0)]  # each with its parent's number. It grows as the loop goes
        for directory, _ in directories:
            directory.children = dict(sorted(directory.children.items()))
            for node in directory.children.values():
                self.count(node)
                if node.kind == DIRECTORY:
                    directories.append((node, directory.number))
        # By mksquashfs's convention, the root's parent has the first number that is not in use.
        directories[0] = (root, len(self.nodes) + 1)
        # A listing holds references to its entries' inodes, so the deepest directories go first.
        for directory, parent in reversed(directories):
            for node in directory.children.values():
                if node.reference != _UNWRITTEN:
                    continue  # a subdirectory, or a further name of a file
                if node.kind == FILE:
                    self.write_file(node)
                else:
                    self.write_special(node)
            self.write_directory(directory, parent)

    def count(self, node: Node) -> None:
        """Count one name of `node`. The first gives it its number."""
        node.links += 1
        if node.links == 1:
            self.nodes.append(node)
            node.number = len(self.nodes)
            node.reference = _UNWRITTEN

    def write_inode(self, node: Node, kind: int, body: bytes) -> None:
        uid = self.ids.setdefault(node.uid, len(self.ids))
        gid = self.ids.setdefault(node.gid, len(self.ids))
        head = records.INODE.pack(kind, node.mode, uid, gid, node.mtime, node.number)
        node.reference = self.inodes.write(head + body)

    def xattr_index(self, node: Node) -> int:
        if not node.xattrs:
            return NO_INDEX
        return self.xattrs.setdefault(node.xattrs, len(self.xattrs))

    def write_file(self, node: Node) -> None:
        too_large = node.start > _LARGEST_U32 or node.size > _LARGEST_U32
        if too_large or node.links > 1 or node.xattrs or node.sparse:
            body = records.LARGE_FILE.pack(
                node.start,
                node.size,
                node.sparse,
                node.links,
                node.fragment,
                node.offset,
                self.xattr_index(node),
            )
            self.write_inode(node, FILE + EXTENDED, body + node.payload)
        else:
            body = records.SMALL_FILE.pack(node.start, node.fragment, node.offset, node.size)
            self.write_inode(node, FILE, body + node.payload)

    def write_special(self, node: Node) -> None:
        kind = node.kind
        body = records.U32.pack(node.links)
        if kind == SYMLINK:
            body += records.U32.pack(len(node.payload))
        body += node.payload
        if node.xattrs:
            kind += EXTENDED
            body += records.U32.pack(self.xattr_index(node))
        self.write_inode(node, kind, body)

    def write_directory(self, node: Node, parent: int) -> None:
        start = self.listings.write(b"")
        block, offset = divmod(start, 1 << 16)
        size, index = self.write_listing(node, block)
        size += records.UNSTORED_ENTRIES
        # A directory's links are its name, its own ".", and the ".." of each subdirectory.
        links = 2 + sum(child.kind == DIRECTORY for child in node.children.values())
        if index or node.xattrs or size > _LARGEST_U16:
            xattrs = self.xattr_index(node)
            body = records.LARGE_DIRECTORY.pack(
                links, size, block, parent, len(index), offset, xattrs
            )
            self.write_inode(node, DIRECTORY + EXTENDED, body + b"".join(index))
        else:
            body = records.SMALL_DIRECTORY.pack(block, links, size, offset, parent)
            self.write_inode(node, DIRECTORY, body)

    def write_listing(self, directory: Node, first_block: int) -> tuple[int, list[bytes]]:
        """Returns the listing's size, and an index that lets a reader skip to a name's block."""
        size = 0
        index: list[bytes] = []
        indexed_block = first_block
        for name, inode_block, number, entries in _runs(directory):
            head = records.RUN_HEAD.pack(len(entries) - 1, inode_block, number)
            run = head + b"".join(entries)
            block = self.listings.write(run) >> 16
            if block != indexed_block and len(index) < _LARGEST_U16:
                index.append(records.DIRECTORY_INDEX.pack(size, block, len(name) - 1) + name)
                indexed_block = block
            size += len(run)
        return size, index


class _Run(NamedTuple):
    """Entries of a listing whose inodes share a metadata block and have nearby numbers."""

    first_name: bytes
    inode_block: int
    first_number: int
    entries: list[bytes]


def _runs(directory: Node) -> list[_Run]:
    runs = []
    # These describe the last run. No inode is in block -1, so the first entry starts a run.
    block = -1
    first_number = 0
    entries: list[bytes] = []
    for name, node in directory.children.items():
        distance = node.number - first_number
        is_near = -0x8000 <= distance < 0x8000  # an entry stores it in 16 signed bits
        if node.reference >> 16 != block or not is_near or len(entries) == records.LONGEST_RUN:
            block = node.reference >> 16
            first_number = node.number
            distance = 0
            entries = []
            runs.append(_Run(name, block, first_number, entries))
        entry = records.ENTRY.pack(node.reference & 0xFFFF, distance, node.kind, len(name) - 1)
        entries.append(entry + name)
    return runs


def _write_xattrs(pairs: _Stream, xattrs: Xattrs) -> bytes:
    """Write one set, and return its row of the xattr table."""
    data = bytearray()
    size = 0  # of the full names, each with its final zero, and of the values
    for prefix, name, value in xattrs:
        data += records.XATTR_NAME.pack(prefix, len(name)) + name
        data += records.U32.pack(len(value)) + value
        size += len(XATTR_PREFIXES[prefix] + name) + 1 + len(value)
    return records.XATTR_SET.pack(pairs.write(bytes(data)), len(xattrs), size)
