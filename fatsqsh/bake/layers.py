"""The layers of the shared steps: found in the cache, or built and published there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.base import Base
from fatsqsh.bake.layer_key import LayerKey, describe_changes, layer_key
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import Layers, recent_layers
from fatsqsh.cache.layout import Cache, unique
from fatsqsh.cache.publish import publish, staging
from fatsqsh.guest.dependencies import meets_demands
from fatsqsh.guest.groups import Group
from fatsqsh.guest.inputs import Inputs
from fatsqsh.guest.steps import Stage, Step
from fatsqsh.model.key import digest
from fatsqsh.model.manifest import LayerUse, Stamp
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.roots import Root, overlay
from fatsqsh.sources.remote_versions import Unanswered, remote_versions
from fatsqsh.squashfs.options import options_like
from fatsqsh.support import report


class Layer(NamedTuple):
    step: str
    entry: Entry
    reused: bool

    @property
    def seconds_saved(self) -> float:
        return (self.entry.stamp.install_seconds or 0) if self.reused else 0

    @property
    def images(self) -> list[Path]:
        return [self.entry.path]

    def use(self) -> LayerUse:
        return LayerUse(self.entry.path.stem, self.reused, self.step)


class Stack:
    """The base, and the layers that lie on it so far."""

    def __init__(self, runner: StepRunner, base: Base, cache: Cache) -> None:
        self.runner = runner
        self.base = base
        self.cache = cache
        self.layers: list[Layer] = []
        self.builds_layers = True  # without it, sharing ends at the first that the cache lacks

    def entries(self) -> list[Entry]:
        return [layer.entry for layer in self.layers]

    def mounted(self) -> AbstractContextManager[Root]:
        images = [self.base.image.path, *(entry.path for entry in self.entries())]
        return overlay(images, self.runner.work, self.runner.namespaces)

    def pack(self, root: Root, output: Path) -> None:
        """Pack what was written to `root` as one more layer."""
        # The graft writes tables of its own, so these need not be compressed.
        options = [*options_like(self.base.image), "-noI", "-noX", "-no-exports"]
        mksquashfs.pack(root.changes, output, options, self.runner.namespaces.as_root)

    def add_shared_steps(self, on_layer: Callable[[Layer], None]) -> Iterator[Group]:
        """Add a layer for each step while they can be shared. Returns the rest of the plan."""
        groups = self.runner.groups()
        for group in groups:
            if group.stage is Stage.QUESTION:
                with self.mounted() as root:
                    self.runner.perform(root, group)
                continue
            layer = self._layer_of(group)
            if layer is None:
                return chain([group], groups)
            self.layers.append(layer)
            on_layer(layer)
        return groups

    def add_commit(
        self, groups: Iterable[Group], output: Path, on_packed: Callable[[], None] | None = None
    ) -> None:
        """Perform the rest of the plan, and pack what it wrote into `output`."""
        with self.mounted() as root:
            checks = self.runner.install(root, groups)
            self.runner.leaks.require_clean(root.changes)
            with report.step("pack"):
                self.pack(root, output)
            if on_packed:
                on_packed()
            for check in checks:
                self.runner.perform(root, check)
        self.runner.discard(root)

    def _layer_of(self, group: Group) -> Layer | None:
        step = group.steps[0]
        if step.inputs is None:
            return None
        try:
            return _SharedStep(self, group, step, step.inputs).find_or_build()
        except Unanswered as why:
            report.note(f"not sharing {step.name} or what follows it: {why}")
            return None


class _SharedStep:
    def __init__(self, stack: Stack, group: Group, step: Step, inputs: Inputs) -> None:
        self.stack = stack
        self.runner = stack.runner
        self.group = group
        self.step = step
        self.inputs = inputs
        self.versions = self._ask_servers()
        self.key = self._key()
        settings = self.runner.request.settings
        self.cached = Layers(stack.cache, self.key.key, settings.deps_max_age, settings.refresh)

    def find_or_build(self) -> Layer | None:
        claim_name = self.cached.claim_name
        layer = self._find()
        if layer is None and self.stack.builds_layers:
            layer = one_at_a_time(self.stack.cache, claim_name, self._find, self._build)
        if layer and layer.reused:
            report.note(f"reusing the layer of {self.step.name}, {layer.entry.path.stem}")
        return layer

    def _ask_servers(self) -> dict[str, str]:
        request = self.runner.request
        return remote_versions(self.inputs.urls, request, self.step.env)

    def _servers_say_the_same(self) -> bool:
        try:
            return self._ask_servers() == self.versions
        except Unanswered:
            return False

    def _key(self) -> LayerKey:
        base = self.stack.base
        request = self.runner.request
        # One registry image, imported twice, may be packed in two ways.
        outside: dict[str, object] = {
            "the base": [base.content_id, options_like(base.image), request.arch],
            # By name and not by key: a layer that is built again need not come out the same.
            "an earlier step": [layer.entry.path.stem for layer in self.stack.layers],
            **self.versions,
        }
        return layer_key(request, self.step, self.inputs, self.runner.plan.tree, outside)

    def _find(self) -> Layer | None:
        entry = self.cached.newest(self._suits)
        if entry is None:
            return None
        return Layer(self.step.name, entry, reused=True)

    def _suits(self, entry: Entry) -> bool:
        return meets_demands(self.inputs.own, entry.stamp.demands or ())

    def _build(self, claim: Claim) -> Layer:
        if why := self._why_again():
            report.note(f"{self.step.name} runs again: {why}")
        with self.stack.mounted() as root, staging(claim) as staged:
            answer = self.runner.perform(root, self.group)
            self.runner.leaks.require_clean(root.changes)
            staged.require_ours()
            key = self.key.key
            if not self._servers_say_the_same():
                key = digest(unique())  # we cannot tell what it got, so it serves this build alone
            slot = self.stack.cache.new_layer(key, self.key.family)
            stamp = Stamp(
                install_seconds=report.seconds_in(self.step.name),
                demands=answer.demands,
                inputs=self.key.parts,
            )
            with report.step("pack dependencies"):
                self.stack.pack(root, staged.path)
                staged.seal(slot, stamp)
                entry = publish(staged, slot)
        self.runner.discard(root)
        return Layer(self.step.name, entry, reused=False)

    def _why_again(self) -> str:
        """By the most similar layer that this step has had. Nothing if it has had none."""
        earlier = recent_layers(self.stack.cache, self.key.family)
        changes = [self.key.changes_since(entry.stamp.inputs or {}) for entry in earlier]
        if not changes:
            return ""
        if self.runner.request.settings.refresh:
            return "asked for with --refresh"
        if fewest := min(changes, key=len):
            return describe_changes(fewest)
        if not all(map(self._suits, earlier)):
            return "its packages need another version of the source's own"
        return "its layer is older than --deps-max-age"
