"""The dependency layer: what the steps before the source leave, shared between commits."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.base import Base
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import Layers
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.publish import publish, staging
from fatsqsh.guest.steps import Stage
from fatsqsh.guest.variables import INDEXES, INDEXES_OF_UV
from fatsqsh.model.key import FORMAT, digest
from fatsqsh.model.manifest import Stamp
from fatsqsh.model.recipe import as_table
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.roots import Root, overlay
from fatsqsh.squashfs.options import options_like
from fatsqsh.support import context, report
from fatsqsh.support.masking import mask_urls


class Layer(NamedTuple):
    entry: Entry
    reused: bool

    @property
    def seconds_saved(self) -> float:
        return (self.entry.stamp.install_seconds or 0) if self.reused else 0


def dependency_layer(runner: StepRunner, base: Base, cache: Cache) -> Layer | None:
    """A layer that is young enough, or a new one. None if there is nothing to share."""
    if runner.plan.unshareable:
        report.note(f"not sharing the dependencies: {runner.plan.unshareable}")
        return None
    if not runner.plan.steps_of(Stage.LAYER):
        return None
    names = [step.name for step in runner.plan.steps_of(Stage.LAYER)]
    settings = runner.request.settings
    layers = Layers(cache, _layer_key(runner, base), settings.deps_max_age, settings.refresh)

    def look() -> Layer | None:
        entry = layers.newest()
        if not entry:
            return None
        return Layer(entry, reused=True)

    def make(claim: Claim) -> Layer:
        slot = layers.new_slot()
        with (
            overlay([base.image.path], runner.work, runner.namespaces) as root,
            staging(claim) as staged,
        ):
            runner.install_dependencies(root)
            staged.require_ours()
            with report.step("pack dependencies"):
                pack_changes(runner, base, root, staged.path)
                staged.seal(slot, Stamp(install_seconds=report.seconds_in(*names)))
                entry = publish(staged, slot)
        runner.discard(root)
        return Layer(entry, reused=False)

    layer = look() or one_at_a_time(cache, layers.claim_name, look, make)
    if layer.reused:
        report.note(f"reusing the dependency layer {layer.entry.path.stem}")
    return layer


def pack_changes(runner: StepRunner, base: Base, root: Root, output: Path) -> None:
    # The graft writes tables of its own, so these need not be compressed.
    options = [*options_like(base.image), "-noI", "-noX", "-no-exports"]
    mksquashfs.pack(root.changes, output, options, runner.namespaces.as_root)


def _layer_key(runner: StepRunner, base: Base) -> str:
    recipe = {
        name: as_table(runner.request.recipe.install)[name]
        for name in ("setup", "installer", "salt", "pass-env")
    }
    indexes = {
        name: mask_urls(context.environ()[name])
        for name in (*INDEXES, *INDEXES_OF_UV)
        if context.environ().get(name)
    }
    # One registry image, imported twice, may be packed in two ways.
    packing = options_like(base.image)
    return digest(
        [FORMAT, base.content_id, packing, runner.request.arch, recipe, indexes, runner.plan.lines]
    )
