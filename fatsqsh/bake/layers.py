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
from fatsqsh.guest.dependencies import meets_demands
from fatsqsh.guest.steps import Stage
from fatsqsh.guest.variables import INDEXES, INDEXES_OF_UV
from fatsqsh.model.key import digest
from fatsqsh.model.manifest import Stamp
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
    if not runner.plan.steps_of(Stage.LAYER):
        return None
    names = [step.name for step in runner.plan.steps_of(Stage.LAYER)]
    settings = runner.request.settings
    layers = Layers(cache, _layer_key(runner, base), settings.deps_max_age, settings.refresh)

    def suits(entry: Entry) -> bool:
        return meets_demands(runner.plan.wheels, entry.stamp.demands or ())

    def look() -> Layer | None:
        entry = layers.newest(suits)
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
                seconds = report.seconds_in(*names)
                staged.seal(slot, Stamp(install_seconds=seconds, demands=runner.answer.demands))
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
    install = runner.request.recipe.install
    environ = context.environ()
    indexes = {name: mask_urls(environ.get(name, "")) for name in (*INDEXES, *INDEXES_OF_UV)}
    return digest(
        {
            "base": base.content_id,
            "packing": options_like(base.image),  # one image, imported twice, may differ in it
            "arch": runner.request.arch,
            "installer": install.installer,
            "salt": install.salt,
            "indexes": indexes,
            "pass-env": {name: environ.get(name) for name in install.pass_env},
            "steps": [step.identity for step in runner.plan.steps_of(Stage.LAYER)],
        }
    )
