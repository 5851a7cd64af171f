"""The three ways to turn installed steps into a file: layered, grafted and plain."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.bake.commit_layer import CommitLayers
from fatsqsh.bake.leaks import file_system_time
from fatsqsh.bake.stack import Base, Layer, Stack
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.bake.steps import Installed, install
from fatsqsh.cache import checksum
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.publish import Staged
from fatsqsh.container import mksquashfs
from fatsqsh.container.roots import unpacked
from fatsqsh.core import report, tasks
from fatsqsh.core.files import is_local
from fatsqsh.core.manifest import LowerImage, Part
from fatsqsh.core.request import Method
from fatsqsh.squashfs.copy import copy_start, write_all
from fatsqsh.squashfs.graft import Extent, Graft
from fatsqsh.squashfs.image import Image, options_like
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import LAYOUT


class BuildOutput(NamedTuple):
    method: Method
    method_reason: str | None = None
    layers: Sequence[Layer] = ()
    checksum: Sequence[Part] = ()  # of the ranges that need not be read again
    below: Sequence[LowerImage] | None = None  # for a layered entry, the base and layers under it


def build_layered(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base is neither copied nor checksummed, and the changes are packed into the cache."""
    stack = Stack(runner, base, staged.claim.cache)
    with install(stack) as (root, checks):
        runner.leaks.require_clean(root.changes)
        top, whole = CommitLayers(stack).split(root.changes, staged.claim)
        with staged.syncing():
            with report.step("pack"):
                stack.pack(top, staged.path)
            runner.check(root, checks)
            with report.step("checksum"):
                checksum = staged.hash_packed()
    below = [*stack.lower_images(), *(whole.lower_images if whole else ())]
    return BuildOutput(Method.GRAFT, layers=stack.layers, below=below, checksum=checksum)


def build_by_graft(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base and the layers are copied in the background while the installer runs."""
    changes = runner.work / "changes.sqsh"
    stack = Stack(runner, base, staged.claim.cache)
    with _grafting(base.image, staged) as fat:

        def add_layer(layer: Layer) -> None:
            for path in layer.images:
                fat.add(path, "copy dependencies")

        with install(stack, on_layer=add_layer) as (root, checks):
            runner.leaks.require_clean(root.changes)
            with report.step("pack"):
                stack.pack(root.changes, changes)
            fat.add(changes, "copy changes", is_reused=False)
            runner.check(root, checks)
        return BuildOutput(Method.GRAFT, layers=stack.layers, checksum=fat.finish())


def graft_layered_entry(entry: Entry, staged: Staged) -> Sequence[Part]:
    """Graft a layered entry into a fat image, installing nothing. Returns the checksum so far."""
    base_path, *layers = entry.below
    with Image(base_path) as base, _grafting(base, staged) as fat:
        for path in layers:
            fat.add(path, "copy dependencies")
        fat.add(entry.path, "copy changes", is_reused=False)
        return fat.finish()


class _FatImage:
    def __init__(self, base: Image, staged: Staged, cleanup: ExitStack) -> None:
        self._graft = Graft(base)
        self._staged = staged
        self._cleanup = cleanup
        self._copies = [cleanup.enter_context(Copy(self._graft.extents[0], staged, "copy base"))]
        self._tree = read_tree(base)

    def add(self, layer: Path, step: str, is_reused: bool = True) -> None:
        extent = self._graft.add(self._cleanup.enter_context(Image(layer)))
        copy = Copy(extent, self._staged, step, is_reused)
        self._copies.append(self._cleanup.enter_context(copy))

    def finish(self) -> list[Part]:
        with report.step("graft"):
            superblock = self._graft.write_tables(self._staged.descriptor, self._tree)
        checksum = [copy.result() for copy in self._copies]
        write_all(self._staged.descriptor, superblock, 0)
        return checksum


@contextmanager
def _grafting(base: Image, staged: Staged) -> Iterator[_FatImage]:
    with ExitStack() as cleanup:
        yield _FatImage(base, staged, cleanup)


class Copy(tasks.Task[Part]):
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


def build_plainly(runner: StepRunner, base: Base, staged: Staged, why: str) -> BuildOutput:
    """Unpack the base, install, and pack everything. The graft is tested against this."""
    with install_unpacked(Stack(runner, base, staged.claim.cache)) as (root, checks):
        staged.require_ours()
        with report.step("pack"):
            options = options_like(base.image)
            mksquashfs.pack(root.changes, staged.path, options, runner.builder.namespaces.as_root)
        runner.check(root, checks)
    return BuildOutput(Method.PLAIN, method_reason=why)


@contextmanager
def install_unpacked(stack: Stack) -> Iterator[Installed]:
    runner = stack.runner
    runner.tarball.result()  # a bad tarball should not cost minutes of unpacking
    with report.step("unpack base"):
        root = unpacked([stack.base.image.path], runner.work, runner.builder.namespaces)
    unpacked_at = file_system_time(runner.work)
    with install(stack, root) as installed:
        runner.leaks.require_clean(root.changes, written_since=unpacked_at)
        yield installed
