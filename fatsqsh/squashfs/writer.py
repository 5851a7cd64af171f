"""Writes the tables of a tree whose data blocks are already in place.

They are not compressed, which any block of a table may choose. squashfuse caches only a few blocks and would expand
them again and again, so a few more megabytes buy a faster start of every container.
"""

from __future__ import annotations

import time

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


def make_tables(
    root: Node, fragments: list[tuple[int, int]], start: int, base: sb.Superblock
) -> tuple[sb.Superblock, bytes]:
    """The superblock, and the bytes that belong at `start`. Block size, compressor and options are those of `base`."""
    tree = _TreeWriter()
    tree.write(root)
    out = bytearray(tree.inodes.close())

    def indexed(rows: bytes, head: bytes = b"") -> int:
        """Append a table and the list of its blocks, and return where that list is."""
        table = _Stream()
        table.write(rows)
        first = start + len(out)
        out.extend(table.close())
        index = start + len(out)
        out.extend(head + b"".join(records.U64.pack(first + block) for block in table.starts))
        return index

    # The kernel and unsquashfs insist on this order, with no gaps.
    directory_table = start + len(out)
    out += tree.listings.close()
    rows = b"".join(records.FRAGMENT.pack(*fragment, 0) for fragment in fragments)
    fragment_table = indexed(rows)
    export_table = xattr_table = sb.NO_TABLE
    if base.export_table != sb.NO_TABLE:
        export_table = indexed(b"".join(records.U64.pack(node.reference) for node in tree.nodes))
    id_table = indexed(b"".join(map(records.U32.pack, tree.ids)))
    if tree.xattrs:
        pairs, head = _Stream(), records.XATTR_TABLE.pack(start + len(out), len(tree.xattrs), 0)
        rows = b"".join(_write_xattrs(pairs, xattrs) for xattrs in tree.xattrs)
        out += pairs.close()
        xattr_table = indexed(rows, head)

    untrue = (sb.NO_XATTRS if tree.xattrs else 0) | (sb.NO_FRAGMENTS if fragments else 0)
    superblock = base._replace(
        inode_count=len(tree.nodes),
        mkfs_time=int(time.time()),
        fragment_count=len(fragments),
        flags=base.flags & ~untrue | sb.PLAIN_INODES | sb.PLAIN_XATTRS,
        id_count=len(tree.ids),
        root_inode=root.reference,
        bytes_used=start + len(out),
        id_table=id_table,
        xattr_table=xattr_table,
        inode_table=start,
        directory_table=directory_table,
        fragment_table=fragment_table,
        export_table=export_table,
    )
    return superblock, bytes(out)


class _Stream:
    """Cuts what is written into metadata blocks."""

    def __init__(self) -> None:
        self.stored, self.pending = bytearray(), bytearray()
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
        self.inodes, self.listings = _Stream(), _Stream()
        self.nodes: list[Node] = []  # in the order of their numbers
        self.ids: dict[int, int] = {}
        self.xattrs: dict[Xattrs, int] = {}

    def write(self, root: Node) -> None:
        self.count(root)
        directories = [(root, 0)]
        for directory, _ in directories:
            directory.children = dict(sorted(directory.children.items()))
            for node in directory.children.values():
                self.count(node)
                if node.kind == DIRECTORY:
                    directories.append((node, directory.number))
        # A listing holds references to its entries' inodes, so the deepest directories go first.
        for directory, parent in reversed(directories):
            for node in directory.children.values():
                if node.reference < 0:
                    self.write_file(node) if node.kind == FILE else self.write_special(node)
            self.write_directory(directory, parent or len(self.nodes) + 1)

    def count(self, node: Node) -> None:
        node.links += 1
        if node.links == 1:
            self.nodes.append(node)
            node.number, node.reference = len(self.nodes), -1

    def write_inode(self, node: Node, large: bool, body: bytes) -> None:
        uid, gid = (
            self.ids.setdefault(node.uid, len(self.ids)),
            self.ids.setdefault(node.gid, len(self.ids)),
        )
        head = records.INODE.pack(
            node.kind + EXTENDED * large, node.mode, uid, gid, node.mtime, node.number
        )
        node.reference = self.inodes.write(head + body)

    def xattr_index(self, node: Node) -> int:
        return self.xattrs.setdefault(node.xattrs, len(self.xattrs)) if node.xattrs else NO_INDEX

    def write_file(self, node: Node) -> None:
        large = bool(node.links > 1 or node.xattrs or node.sparse or (node.start | node.size) >> 32)
        if large:
            body = records.LARGE_FILE.pack(
                node.start,
                node.size,
                node.sparse,
                node.links,
                node.fragment,
                node.offset,
                self.xattr_index(node),
            )
        else:
            body = records.SMALL_FILE.pack(node.start, node.fragment, node.offset, node.size)
        self.write_inode(node, large, body + node.payload)

    def write_special(self, node: Node) -> None:
        head = records.U32.pack(node.links) + (
            records.U32.pack(len(node.payload)) if node.kind == SYMLINK else b""
        )
        xattrs = records.U32.pack(self.xattr_index(node)) if node.xattrs else b""
        self.write_inode(node, bool(xattrs), head + node.payload + xattrs)

    def write_directory(self, node: Node, parent: int) -> None:
        block, offset = divmod(self.listings.write(b""), 1 << 16)
        size, indexed_block = 0, block
        index: list[bytes] = []  # lets a reader skip to the metadata block that holds a name
        for name, run in _runs(node):
            run_block = self.listings.write(run) >> 16
            if run_block != indexed_block and len(index) < 0xFFFF:
                index.append(records.DIRECTORY_INDEX.pack(size, run_block, len(name) - 1) + name)
                indexed_block = run_block
            size += len(run)
        links = 2 + sum(child.kind == DIRECTORY for child in node.children.values())
        if index or node.xattrs or size + 3 > 0xFFFF:
            body = records.LARGE_DIRECTORY.pack(
                links, size + 3, block, parent, len(index), offset, self.xattr_index(node)
            )
            self.write_inode(node, True, body + b"".join(index))
        else:
            self.write_inode(
                node, False, records.SMALL_DIRECTORY.pack(block, links, size + 3, offset, parent)
            )


def _runs(directory: Node) -> list[tuple[bytes, bytes]]:
    """A listing in runs, each with its first name. A run's inodes share a metadata block and have near numbers."""
    runs: list[tuple[bytes, Node, list[bytes]]] = []
    entries: list[bytes] = []
    block = number = -1
    for name, node in directory.children.items():
        if (
            node.reference >> 16 != block
            or len(entries) == 256
            or not -0x8000 <= node.number - number < 0x8000
        ):
            block, number, entries = node.reference >> 16, node.number, []
            runs.append((name, node, entries))
        entries.append(
            records.ENTRY.pack(
                node.reference & 0xFFFF, node.number - number, node.kind, len(name) - 1
            )
            + name
        )
    return [
        (
            name,
            records.RUN_HEAD.pack(len(run) - 1, first.reference >> 16, first.number)
            + b"".join(run),
        )
        for name, first, run in runs
    ]


def _write_xattrs(pairs: _Stream, xattrs: Xattrs) -> bytes:
    """Write one set, and return its row of the xattr table."""
    data = b"".join(
        records.XATTR_NAME.pack(prefix, len(name)) + name + records.U32.pack(len(value)) + value
        for prefix, name, value in xattrs
    )
    size = sum(
        len(XATTR_PREFIXES[prefix] + name) + 1 + len(value) for prefix, name, value in xattrs
    )
    return records.XATTR_SET.pack(pairs.write(data), len(xattrs), size)
