"""The base and the layers on it, as a build mounts them and adds to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.base import Base
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.supports import layer_as_support
from fatsqsh.guest.groups import Group
from fatsqsh.model.manifest import LayerUse, Support
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.roots import Root, overlay
from fatsqsh.squashfs.options import options_like
from fatsqsh.support import report


class Layer(NamedTuple):
    """What one step made: one image, or an earlier layer and the differences on it."""

    step: str
    entry: Entry
    reused: bool

    @property
    def seconds_saved(self) -> float:
        """What installing it from nothing would have taken, beyond what this build spent on it."""
        return max(0, (self.entry.stamp.install_seconds or 0) - report.seconds_in(self.step))

    @property
    def images(self) -> list[Path]:
        if self.entry.stamp.is_empty:
            return list(self.entry.below)
        return [*self.entry.below, self.entry.path]

    @property
    def supports(self) -> list[Support]:
        """The same images, as the stamp of one that lies on them names them."""
        supports = list(self.entry.stamp.below or ())
        if not self.entry.stamp.is_empty:
            supports.append(layer_as_support(self.entry))
        return supports

    def use(self) -> LayerUse:
        return LayerUse(self.entry.path.stem, self.reused, self.step)


class Stack:
    def __init__(self, runner: StepRunner, base: Base, cache: Cache) -> None:
        self.runner = runner
        self.base = base
        self.cache = cache
        self.layers: list[Layer] = []
        self.builds_layers = True  # without it, sharing ends at the first that the cache lacks

    @property
    def images(self) -> list[Path]:
        """The lowest first."""
        return [self.base.image.path, *(path for layer in self.layers for path in layer.images)]

    def mounted(self, *on_top: Path) -> AbstractContextManager[Root]:
        return overlay([*self.images, *on_top], self.runner.work, self.runner.namespaces)

    def pack(self, changes: Path, output: Path) -> None:
        """Pack what was written to a root as one more layer."""
        # The graft writes tables of its own, so these need not be compressed.
        options = [*options_like(self.base.image), "-noI", "-noX", "-no-exports"]
        mksquashfs.pack(changes, output, options, self.runner.namespaces.as_root)

    def add_commit(
        self, groups: Iterable[Group], output: Path, on_packed: Callable[[], None] | None = None
    ) -> None:
        """Perform the rest of the plan, and pack what it wrote into `output`."""
        with self.mounted() as root:
            checks = self.runner.install(root, groups)
            self.runner.leaks.require_clean(root.changes)
            with report.step("pack"):
                self.pack(root.changes, output)
            if on_packed:
                on_packed()
            for check in checks:
                self.runner.perform(root, check)
        self.runner.discard(root)
