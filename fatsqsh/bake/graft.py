"""The fast build of a fat image: the blocks of the base and of each layer, under new tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fatsqsh.bake.base import Base
from fatsqsh.bake.copies import Copy
from fatsqsh.bake.layers import add_shared_steps
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.publish import Staged
from fatsqsh.model.manifest import Part
from fatsqsh.model.request import Method
from fatsqsh.squashfs.copy import write_all
from fatsqsh.squashfs.graft import Graft
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.support import report


def build_by_graft(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base and the layers are copied in the background while the installer runs."""
    changes = runner.work / "changes.sqsh"
    stack = Stack(runner, base, staged.claim.cache)
    with _grafting(base.image, staged) as fat:

        def add_layer(layer: Layer) -> None:
            for path in layer.images:
                fat.add(path, "copy dependencies")

        def add_changes() -> None:
            fat.add(changes, "copy changes", is_reused=False)

        rest = add_shared_steps(stack, add_layer)
        stack.add_commit(rest, changes, on_packed=add_changes)
        return BuildOutput(Method.GRAFT, layers=stack.layers, checksum=fat.finish())


def graft_layered_entry(entry: Entry, staged: Staged) -> Sequence[Part]:
    """Make a fat image of it, with nothing installed. Returns the checksum so far."""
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
