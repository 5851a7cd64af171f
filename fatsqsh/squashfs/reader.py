"""Reads an image's inode and directory tables into a tree, and finds files in that tree.

This code runs for every file of a base, in every build. So a directory entry's checks are inline in
the loop, which saves a function call per entry.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from fatsqsh.squashfs import records
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import (
    CHARACTER_DEVICE,
    DIRECTORY,
    EXTENDED,
    FIFO,
    FILE,
    NO_INDEX,
    SOCKET,
    SYMLINK,
    Node,
    is_opaque,
)

_MOST_SYMLINKS = 40  # in one path, as in Linux
_SLASH = ord("/")


def read_tree(image: Image, data_shift: int = 0, fragment_shift: int = 0) -> Node:
    """The root directory.

    The shifts say where the image's data and fragments will lie in a larger image.
    """
    try:
        return _Reader(image, data_shift, fragment_shift).read()
    except (struct.error, LookupError):
        raise ImageError("its tables are damaged") from None


def read_node(image: Image, path: bytes) -> Node | None:
    """Like `find`, but it reads only the directories that lead to `path`."""
    try:
        reader = _Reader(image, data_shift=0, fragment_shift=0)
        return find(reader.node(image.superblock.root_inode), path, reader.list_on_demand)
    except (struct.error, LookupError):
        raise ImageError("its tables are damaged") from None


@contextmanager
def has_path_in(paths: Sequence[Path]) -> Iterator[Callable[[str], bool]]:
    """A function that tells whether any of these images has a path. It follows no link."""
    with _opened_on_demand() as reader_of:

        def holds(path: Path, name: str) -> bool:
            return not reader_of(path).walk(name)[1]

        yield lambda name: any(holds(path, name) for path in paths)


@contextmanager
def shows_path(paths: Sequence[Path]) -> Iterator[Callable[[bytes], bool]]:
    """A function that tells whether an overlay of these images, the lowest first, has a path."""
    with _opened_on_demand() as reader_of:

        def shows(name: bytes) -> bool:
            text = os.fsdecode(name)
            for reader in map(reader_of, reversed(paths)):
                node, rest = reader.walk(text)
                if not rest:
                    return node.kind != CHARACTER_DEVICE
                parents = (reader.walk(str(one))[0] for one in Path(text).parents[:-1])
                if node.kind != DIRECTORY or any(map(is_opaque, parents)):
                    return False
            return False

        yield shows


@contextmanager
def has_files_in(paths: Sequence[Path], ignoring: Sequence[str]) -> Iterator[Callable[[str], bool]]:
    """A function that tells whether a mount at a path would meet anything but directories.

    An image that cannot be read counts as empty: starting it will say what is wrong.
    """
    with _opened_on_demand() as reader_of:

        def holds(path: Path, name: str) -> bool:
            with suppress(OSError, ImageError, struct.error, LookupError):
                node, rest = reader_of(path).walk(os.path.normpath(name).lstrip("/"))
                pending = [] if rest and node.kind == DIRECTORY else [node]
                while pending:
                    if (node := pending.pop()).kind != DIRECTORY:
                        return True
                    reader_of(path).list_on_demand(node)
                    children = node.children.items()
                    pending += [
                        child for name, child in children if os.fsdecode(name) not in ignoring
                    ]
            return False

        yield lambda name: any(holds(path, name) for path in paths)


@contextmanager
def _opened_on_demand() -> Iterator[Callable[[Path], _Reader]]:
    with ExitStack() as images:

        @cache
        def reader_of(path: Path) -> _Reader:
            return _Reader(images.enter_context(Image(path)), data_shift=0, fragment_shift=0)

        yield reader_of


def find(root: Node, path: bytes, on_entering: Callable[[Node], None] | None = None) -> Node | None:
    """The node at `path`, following symbolic links within the image."""
    trail = [root]  # from the root down to where the walk stands
    ahead = path.split(b"/")
    symlinks = 0
    while ahead:
        name = ahead.pop(0)
        if trail[-1].kind != DIRECTORY or symlinks > _MOST_SYMLINKS:
            return None
        if name in (b"", b"."):
            continue
        if name == b"..":
            trail = trail[:-1] or [root]
            continue
        if on_entering:
            on_entering(trail[-1])
        node = trail[-1].children.get(name)
        if not node:
            return None
        if node.kind == SYMLINK:
            symlinks += 1
            ahead = node.payload.split(b"/") + ahead
            if node.payload.startswith(b"/"):
                trail = [root]
        else:
            trail.append(node)
    return trail[-1]


def read_file(image: Image, file: Node) -> bytes:
    pieces = []
    start = file.start
    for (length,) in records.U32.iter_unpack(file.payload):
        pieces.append(image.data_block(start, length))
        start += length & (records.PLAIN_BLOCK - 1)
    if file.fragment != NO_INDEX:
        pieces.append(image.data_block(*image.fragments[file.fragment])[file.offset :])
    return b"".join(pieces)[: file.size]


def first_block(image: Image, file: Node) -> bytes:
    """The beginning of a file's content, or all of a small file's."""
    if file.payload:
        (length,) = records.U32.unpack_from(file.payload)
        return image.data_block(file.start, length)[: file.size]
    if file.fragment == NO_INDEX:
        return b""
    start, length = image.fragments[file.fragment]
    return image.data_block(start, length)[file.offset : file.offset + file.size]


class _Reader:
    def __init__(self, image: Image, data_shift: int, fragment_shift: int) -> None:
        self.superblock = image.superblock
        self.data_shift = data_shift
        self.fragment_shift = fragment_shift
        self.inodes = image.table(self.superblock.inode_table, self.superblock.directory_table)
        self.listings = image.directory_table()
        self.ids = image.ids()
        self.xattrs = image.xattr_sets()
        self.fragment_count = len(image.fragments)
        self.nodes: dict[int, Node] = {}  # by reference, so that hard links share a Node
        # Directories whose entries are still to be read, with each listing's reference and size.
        self.unlisted: list[tuple[Node, int, int]] = []
        # In a sound image no two inodes or listings overlap, so no byte is read twice. Enforcing
        # that bounds the time and memory that a damaged image can take.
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

    def walk(self, path: str) -> tuple[Node, list[bytes]]:
        """The last node on the way to `path`, and the names that remain. It follows no link."""
        root = self.superblock.root_inode
        node = self.nodes.get(root) or self.node(root)
        rest = os.fsencode(path).split(b"/")
        while rest and node.kind == DIRECTORY:
            self.list_on_demand(node)
            if rest[0] not in node.children:
                break
            node = node.children[rest.pop(0)]
        return node, rest

    def list_on_demand(self, directory: Node) -> None:
        for index, (node, reference, size) in enumerate(self.unlisted):
            if node is directory:
                del self.unlisted[index]
                self.list_directory(directory, reference, size)
                return

    def list_directory(self, directory: Node, reference: int, size: int) -> None:
        self.spend(size)
        data = self.listings.data
        position = self.listings.locate(reference)
        end = position + size
        entry_size = records.ENTRY.size
        previous = b""
        while position < end:
            # The format stores a run's count and a name's length less one.
            count, block, _ = records.RUN_HEAD.unpack_from(data, position)
            position += records.RUN_HEAD.size
            for _ in range(count + 1):
                offset, _, kind, length = records.ENTRY.unpack_from(data, position)
                name_start = position + entry_size
                position = name_start + length + 1
                name = data[name_start:position]
                if position > end or length >= records.LONGEST_NAME:
                    raise ImageError("a directory is damaged")
                # Names are sorted, and none may lead out of its directory.
                if name <= previous or _SLASH in name or name in (b".", b".."):
                    raise ImageError("a directory is damaged")
                node = self.node(block << 16 | offset)
                if node.kind != kind:
                    raise ImageError("a directory disagrees with an inode")
                directory.children[name] = node
                previous = name

    def node(self, reference: int) -> Node:
        if reference in self.nodes:
            node = self.nodes[reference]
            if node.kind == DIRECTORY:
                raise ImageError("a directory has two names")
            return node
        position = self.inodes.locate(reference)
        kind, mode, uid, gid, mtime, _ = records.INODE.unpack_from(self.inodes.data, position)
        position += records.INODE.size
        if not DIRECTORY <= kind <= SOCKET + EXTENDED:
            raise ImageError(f"an inode is of the unknown type {kind}")
        large = kind > EXTENDED
        if large:
            kind -= EXTENDED
        node = Node(kind, mode, self.ids[uid], self.ids[gid], mtime)
        self.nodes[reference] = node
        # Each of these reads the rest of the inode into `node`, and returns its xattrs' index.
        if kind == FILE:
            xattrs = self.file(node, position, large)
        elif kind == DIRECTORY:
            xattrs = self.directory(node, position, large)
        else:
            xattrs = self.special(node, position, large)
        if xattrs != NO_INDEX:
            node.xattrs = self.xattrs[xattrs]
        return node

    def directory(self, node: Node, position: int, large: bool) -> int:
        data = self.inodes.data
        xattrs = NO_INDEX
        if large:
            fields = records.LARGE_DIRECTORY.unpack_from(data, position)
            _, size, block, _, _, offset, xattrs = fields
        else:
            block, _, size, offset, _ = records.SMALL_DIRECTORY.unpack_from(data, position)
        node.children = {}
        size -= records.UNSTORED_ENTRIES
        if size > 0:
            self.unlisted.append((node, block << 16 | offset, size))
        return xattrs

    def file(self, node: Node, position: int, large: bool) -> int:
        data = self.inodes.data
        xattrs = NO_INDEX
        if large:
            fields = records.LARGE_FILE.unpack_from(data, position)
            start, node.size, node.sparse, _, fragment, node.offset, xattrs = fields
            position += records.LARGE_FILE.size
        else:
            start, fragment, node.offset, node.size = records.SMALL_FILE.unpack_from(data, position)
            node.sparse = 0
            position += records.SMALL_FILE.size
        blocks, tail = divmod(node.size, self.superblock.block_size)
        if fragment == NO_INDEX:
            node.fragment = NO_INDEX
            if tail:  # with no fragment to hold it, the tail has a block of its own
                blocks += 1
        elif fragment < self.fragment_count:
            node.fragment = fragment + self.fragment_shift
        else:
            raise ImageError("a file names a fragment that does not exist")
        if not blocks:
            node.start = 0
            node.payload = b""
            return xattrs
        if start > self.superblock.inode_table:
            raise ImageError("a file's data lies outside the data area")
        node.start = start + self.data_shift
        node.payload = self.payload(position, blocks * records.U32.size)
        return xattrs

    def special(self, node: Node, position: int, large: bool) -> int:
        data = self.inodes.data
        position += records.U32.size  # past the number of links, which the writer counts anew
        if node.kind == SYMLINK:
            (length,) = records.U32.unpack_from(data, position)
            position += records.U32.size
        elif node.kind in (FIFO, SOCKET):
            length = 0
        else:
            length = records.U32.size  # a device's number
        node.payload = self.payload(position, length)
        xattrs = NO_INDEX
        if large:
            (xattrs,) = records.U32.unpack_from(data, position + length)
        return xattrs

    def payload(self, position: int, length: int) -> bytes:
        self.spend(length)
        if position + length > len(self.inodes.data):
            raise ImageError("an inode is cut short")
        return self.inodes.data[position : position + length]

    def spend(self, length: int) -> None:
        self.unread -= length
        if self.unread < 0:
            raise ImageError("its tables overlap")
