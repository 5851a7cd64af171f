"""Makes one ordinary image from a base and layers of changes, without expanding any file's data.

    superblock | the base's blocks | each layer's blocks | new tables for the merged tree

The base's blocks keep their offsets. Every copied range is page-aligned, so it can be a reflink.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.cache import checksum
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.publish import Staged
from fatsqsh.core import report, tasks
from fatsqsh.core.files import is_local
from fatsqsh.core.manifest import Part
from fatsqsh.squashfs.copy import copy_start, write_all
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree, shows_path
from fatsqsh.squashfs.superblock import LAYOUT, ImageError, page_aligned
from fatsqsh.squashfs.tree import Node, drop_idle_whiteouts, merge, tidy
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

    def write_tables(
        self, output: int, root: Node, clean_up: Callable[[Node], None] = tidy
    ) -> bytes:
        """Merge the layers into the base's tree and write its tables. Returns the superblock."""
        fragments = list(self.base.fragments)
        for layer, offset, _ in self.extents[1:]:
            merge(root, read_tree(layer, data_shift=offset, fragment_shift=len(fragments)))
            fragments += [(start + offset, length) for start, length in layer.fragments]
        clean_up(root)
        superblock, tables = make_tables(root, fragments, self.end, self.base.superblock)
        padded = tables.ljust(page_aligned(len(tables)), b"\0")
        write_all(output, padded, self.end)
        return LAYOUT.pack(*superblock)


def graft_layered_entry(entry: Entry, staged: Staged) -> Sequence[Part]:
    """Graft a layered entry into a fat image, installing nothing. Returns the checksum so far."""
    base_path, *layers = entry.below
    with Image(base_path) as base, grafting(base, staged) as fat:
        fat.add_layers(layers)
        fat.add_commit(entry.path)
        return fat.finish()


def graft_into_one_layer(layers: Sequence[Path], below: Sequence[Path], output: int) -> None:
    """Write one layer that does to the images `below` what `layers` do."""
    with ExitStack() as opened:
        first, *others = (opened.enter_context(Image(layer)) for layer in layers)
        graft = Graft(first)
        for layer in others:
            graft.add(layer)
        for image, offset, length in graft.extents:
            for _ in copy_start(image.descriptor, length, output, offset):
                tasks.checkpoint()
        is_below = opened.enter_context(shows_path(below))
        clean_up = partial(drop_idle_whiteouts, is_below=is_below)
        write_all(output, graft.write_tables(output, read_tree(first), clean_up), 0)


class FatImage:
    def __init__(self, base: Image, staged: Staged, cleanup: ExitStack) -> None:
        self._graft = Graft(base)
        self._staged = staged
        self._cleanup = cleanup
        self._copies = [cleanup.enter_context(_Copy(self._graft.extents[0], staged, "copy base"))]
        self._tree = read_tree(base)

    def add_layers(self, layers: Sequence[Path]) -> None:
        for layer in layers:
            self._add(layer, "copy dependencies", is_reused=True)

    def add_commit(self, layer: Path) -> None:
        self._add(layer, "copy changes", is_reused=False)

    def _add(self, layer: Path, step: str, is_reused: bool) -> None:
        extent = self._graft.add(self._cleanup.enter_context(Image(layer)))
        copy = _Copy(extent, self._staged, step, is_reused)
        self._copies.append(self._cleanup.enter_context(copy))

    def finish(self) -> list[Part]:
        with report.step("graft"):
            superblock = self._graft.write_tables(self._staged.descriptor, self._tree)
        checksum = [copy.result() for copy in self._copies]
        write_all(self._staged.descriptor, superblock, 0)
        return checksum


@contextmanager
def grafting(base: Image, staged: Staged) -> Iterator[FatImage]:
    with ExitStack() as cleanup:
        yield FatImage(base, staged, cleanup)


class _Copy(tasks.Task[Part]):
    """Copies an extent into the fat image. The result is its checksum, at its new offset."""

    def __init__(self, extent: Extent, staged: Staged, step: str, is_reused: bool = True) -> None:
        self._extent = extent
        self._cache = staged.claim.cache
        self._step = step
        self._is_reused = is_reused
        # Duplicate the descriptors, since this task may outlive the build if the file system hangs.
        self._source = os.dup(extent.image.descriptor)
        self._output = os.dup(staged.descriptor)
        super().__init__(self._copy_and_hash, grace=5)

    def _copy_and_hash(self) -> Part:
        try:
            with tasks.Task(self._hash) as hashing:
                with report.step(self._step):
                    self._copy()
                part = hashing.result()
                return replace(part, offset=self._extent.offset + part.offset)
        finally:
            os.close(self._source)
            os.close(self._output)

    def _copy(self) -> None:
        _, offset, length = self._extent
        done = 0
        local = is_local(self._cache.root)
        for count in copy_start(self._source, length, self._output, offset, local):
            tasks.checkpoint()
            done += count
            report.progress(self._step, done, length)
        os.fdatasync(self._output)  # syncing now overlaps with the installer, so costs no time

    def _hash(self) -> Part:
        """Hash the extent without its superblock, which the graft replaces."""
        start = LAYOUT.size
        length = self._extent.length - start
        if not self._is_reused:
            return checksum.hash_range(self._source, start, length)
        path = self._extent.image.path
        return checksum.remembered(self._cache, path, self._source, start, length)
