"""Makes one ordinary image from a base and layers of changes, without expanding any file's data.

    superblock | the base's blocks | each layer's blocks | new tables for the merged tree

The base's blocks keep their offsets. Every copied range is page-aligned, so it can be a reflink.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from fatsqsh.squashfs.copy import write_all
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import LAYOUT, ImageError, page_aligned
from fatsqsh.squashfs.tree import Node, merge, tidy
from fatsqsh.squashfs.writer import make_tables


class Extent(NamedTuple):
    """The first `length` bytes of `image` belong at `offset` in the result."""

    image: Image
    offset: int
    length: int


class Graft:
    """The layout of the grafted image.

    The caller copies the extents, in any order and as early as it likes, and writes the superblock
    last.
    """

    def __init__(self, base: Image) -> None:
        self.base = base
        self.extents: list[Extent] = []
        self.end = 0
        self.add(base)

    def add(self, layer: Image) -> Extent:
        """`layer` is an overlay's upper directory, packed with `options_like` the base."""
        ours = self.base.superblock
        theirs = layer.superblock
        if ours.compressor != theirs.compressor or ours.block_size != theirs.block_size:
            raise ImageError("a layer's compressor or block size is not the base's")
        # An image's data blocks end where its first table begins.
        length = min(page_aligned(theirs.inode_table), os.fstat(layer.descriptor).st_size)
        extent = Extent(layer, self.end, length)
        self.extents.append(extent)
        self.end += page_aligned(length)
        return extent

    def write_tables(self, output: int, root: Node) -> bytes:
        """Merge the layers into the base's tree and write its tables. Returns the superblock."""
        fragments = list(self.base.fragments)
        for layer, offset, _ in self.extents[1:]:
            merge(root, read_tree(layer, data_shift=offset, fragment_shift=len(fragments)))
            fragments += [(start + offset, length) for start, length in layer.fragments]
        tidy(root)
        superblock, tables = make_tables(root, fragments, self.end, self.base.superblock)
        padded = tables.ljust(page_aligned(len(tables)), b"\0")
        write_all(output, padded, self.end)
        return LAYOUT.pack(*superblock)
