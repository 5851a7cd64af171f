"""Reads an image's inode and directory tables into a tree."""

from __future__ import annotations

import struct

from fatsqsh.squashfs import records
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import DIRECTORY, EXTENDED, FIFO, FILE, NO_INDEX, SOCKET, SYMLINK, Node


def read_tree(image: Image, data_shift: int = 0, fragment_shift: int = 0) -> Node:
    """The root directory. The shifts say where the image's data and fragments will lie in a larger image."""
    try:
        return _Reader(image, data_shift, fragment_shift).read()
    except (struct.error, LookupError):
        raise ImageError("its tables are damaged") from None


def find(root: Node, path: bytes) -> Node | None:
    """The node at `path`, following symbolic links within the image."""
    trail, ahead, hops = [root], path.split(b"/"), 0
    while ahead:
        name = ahead.pop(0)
        if trail[-1].kind != DIRECTORY or hops > 40:
            return None
        if name == b"..":
            trail = trail[:-1] or [root]
        elif name not in (b"", b"."):
            if not (node := trail[-1].children.get(name)):
                return None
            if node.kind == SYMLINK:
                ahead, hops = node.payload.split(b"/") + ahead, hops + 1
                trail = [root] if node.payload.startswith(b"/") else trail
            else:
                trail.append(node)
    return trail[-1]


def first_block(image: Image, file: Node) -> bytes:
    if file.payload:
        return image.data_block(file.start, records.U32.unpack_from(file.payload)[0])[: file.size]
    if file.fragment == NO_INDEX:
        return b""
    return image.data_block(*image.fragments[file.fragment])[file.offset : file.offset + file.size]


class _Reader:
    def __init__(self, image: Image, data_shift: int, fragment_shift: int) -> None:
        self.superblock, self.data_shift, self.fragment_shift = (
            image.superblock,
            data_shift,
            fragment_shift,
        )
        self.inodes = image.table(self.superblock.inode_table, self.superblock.directory_table)
        self.listings = image.directory_table()
        self.ids, self.xattrs, self.fragment_count = (
            image.ids(),
            image.xattr_sets(),
            len(image.fragments),
        )
        self.nodes: dict[int, Node] = {}
        self.unlisted: list[tuple[Node, int, int]] = []
        # No two inodes or listings overlap. Holding a damaged image to that bounds the time and memory it can take.
        self.unread = len(self.inodes.data) + len(self.listings.data)

    def read(self) -> Node:
        root = self.node(self.superblock.root_inode)
        if root.kind != DIRECTORY:
            raise ImageError("its root is not a directory")
        while self.unlisted:
            self.list_directory(*self.unlisted.pop())
        if len(self.nodes) != self.superblock.inode_count:
            raise ImageError("its number of inodes disagrees with the superblock")
        return root

    def list_directory(self, directory: Node, reference: int, size: int) -> None:
        self.spend(size)
        data, position, previous = self.listings.data, self.listings.locate(reference), b""
        end = position + size
        while position < end:
            count, block, _ = records.RUN_HEAD.unpack_from(data, position)
            position += records.RUN_HEAD.size
            for _ in range(count + 1):
                offset, _, kind, length = records.ENTRY.unpack_from(data, position)
                name = data[position + 8 : position + 9 + length]
                position += 9 + length
                if (
                    name <= previous
                    or length > 255
                    or position > end
                    or b"/" in name
                    or name in (b".", b"..")
                ):
                    raise ImageError("a directory is damaged")
                node = directory.children[name] = self.node(block << 16 | offset)
                if node.kind != kind:
                    raise ImageError("a directory disagrees with an inode")
                previous = name

    def node(self, reference: int) -> Node:
        if node := self.nodes.get(reference):
            if node.kind == DIRECTORY:
                raise ImageError("a directory has two names")
            return node
        data, position = self.inodes.data, self.inodes.locate(reference)
        kind, mode, uid, gid, mtime, _ = records.INODE.unpack_from(data, position)
        if not DIRECTORY <= kind <= SOCKET + EXTENDED:
            raise ImageError(f"an inode is of the unknown type {kind}")
        large = kind > EXTENDED
        node = self.nodes[reference] = Node(
            kind - EXTENDED * large, mode, self.ids[uid], self.ids[gid], mtime
        )
        body = (
            self.file
            if node.kind == FILE
            else self.directory
            if node.kind == DIRECTORY
            else self.special
        )
        xattrs = body(node, position + records.INODE.size, large)
        if xattrs != NO_INDEX:
            node.xattrs = self.xattrs[xattrs]
        return node

    def directory(self, node: Node, position: int, large: bool) -> int:
        xattrs = NO_INDEX
        if large:
            _, size, block, _, _, offset, xattrs = records.LARGE_DIRECTORY.unpack_from(
                self.inodes.data, position
            )
        else:
            block, _, size, offset, _ = records.SMALL_DIRECTORY.unpack_from(
                self.inodes.data, position
            )
        node.children = {}
        if size > 3:  # the size counts "." and "..", which are not stored
            self.unlisted.append((node, block << 16 | offset, size - 3))
        return xattrs

    def file(self, node: Node, position: int, large: bool) -> int:
        if large:
            fields = records.LARGE_FILE.unpack_from(self.inodes.data, position)
            start, node.size, node.sparse, _, fragment, node.offset, xattrs = fields
            position += records.LARGE_FILE.size
        else:
            start, fragment, node.offset, node.size = records.SMALL_FILE.unpack_from(
                self.inodes.data, position
            )
            node.sparse, xattrs = 0, NO_INDEX
            position += records.SMALL_FILE.size
        blocks, tail = divmod(node.size, self.superblock.block_size)
        if fragment == NO_INDEX:
            node.fragment, blocks = NO_INDEX, blocks + bool(tail)
        elif fragment < self.fragment_count:
            node.fragment = fragment + self.fragment_shift
        else:
            raise ImageError("a file names a fragment that does not exist")
        if blocks and start > self.superblock.inode_table:
            raise ImageError("a file's data lies outside the data area")
        node.start = start + self.data_shift if blocks else 0
        node.payload = self.payload(position, 4 * blocks) if blocks else b""
        return int(xattrs)

    def special(self, node: Node, position: int, large: bool) -> int:
        position, length = position + 4, 0 if node.kind >= FIFO else 4
        if node.kind == SYMLINK:
            position, length = position + 4, records.U32.unpack_from(self.inodes.data, position)[0]
        node.payload = self.payload(position, length)
        return (
            records.U32.unpack_from(self.inodes.data, position + length)[0] if large else NO_INDEX
        )

    def payload(self, position: int, length: int) -> bytes:
        self.spend(length)
        if position + length > len(self.inodes.data):
            raise ImageError("an inode is cut short")
        return self.inodes.data[position : position + length]

    def spend(self, length: int) -> None:
        self.unread -= length
        if self.unread < 0:
            raise ImageError("its tables overlap")
