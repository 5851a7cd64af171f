"""The loop over a plan's steps. A shared step's layer is found in the cache, or built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.bake.commit_layer import CommitLayers
from fatsqsh.bake.layer_key import LayerKey, describe_changes, layer_key, project_identity
from fatsqsh.bake.leaks import file_system_time
from fatsqsh.bake.new_layer import NewLayer, make_layer
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import Layers, recent_layers
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.container.roots import Root, unpacked
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import unique
from fatsqsh.core.request import digest
from fatsqsh.guest.steps import Group, Inputs, Stage, Step
from fatsqsh.guest.wheels import meets_version_bounds
from fatsqsh.sources.remote_versions import Unanswered
from fatsqsh.squashfs.image import options_like


class Installed(NamedTuple):
    root: Root  # its changes become the commit's layer
    checks: list[Group]  # to be performed after packing, so that they leave nothing in the image


@contextmanager
def install(
    stack: Stack, on_layer: Callable[[Sequence[Path]], None] = lambda images: None
) -> Iterator[Installed]:
    """Perform the plan's steps, and search what they wrote for secrets.

    Each step gets a layer, cached or newly built, until a step cannot be shared. That step and
    the rest write to the commit's root. In a plain build, that root is the unpacked base.
    """
    runner = stack.runner
    commit_root = None
    unpacked_at = 0
    if stack.why_plain:
        runner.source.result()  # a bad tarball should not cost minutes of unpacking
        with report.step("unpack base"):
            commit_root = unpacked(stack.images, runner.work, runner.builder.namespaces)
        unpacked_at = file_system_time(runner.work)
    checks = []
    with ExitStack() as mounts:
        for group in runner.groups():
            if group.stage is Stage.CHECK:
                checks.append(group)
            elif commit_root:
                runner.perform(commit_root, group)
            elif group.stage is Stage.METADATA:
                with stack.mounted() as throwaway_root:
                    runner.perform(throwaway_root, group)
            elif layer := _layer_of(stack, group):
                stack.layers.append(layer)
                on_layer(layer.images)
            else:
                commit_root = mounts.enter_context(
                    stack.mounted(earlier_commit=CommitLayers(stack).latest())
                )
                runner.perform(commit_root, group)
        assert commit_root, "every plan puts the source in place, which no layer can hold"
        runner.leaks.require_clean(commit_root.changes, written_since=unpacked_at)
        yield Installed(commit_root, checks)
    if not stack.why_plain:
        runner.discard(commit_root)


def _layer_of(stack: Stack, group: Group) -> Layer | None:
    step = group.steps[0]
    if step.inputs is None:
        return None
    try:
        return _SharedStep(stack, group, step, step.inputs).find_or_build()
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
        self.versions = self.runner.urls.ask(self.step)
        self.key = self._key()
        self.project = project_identity(self.runner.request, self.runner.plan)
        settings = self.runner.request.settings
        self.cached = Layers(stack.cache, self.key.key, settings.deps_max_age, settings.refresh)

    def find_or_build(self) -> Layer | None:
        layer = self._find()
        if layer or not self.stack.builds_layers:
            return layer
        return one_at_a_time(self.stack.cache, self.cached.claim_name, self._find, self._build)

    def _urls_are_unchanged(self) -> bool:
        try:
            return self.runner.urls.ask(self.step) == self.versions
        except Unanswered:
            return False

    def _key(self) -> LayerKey:
        base = self.stack.base
        request = self.runner.request
        # The packing options count because two imports of one registry image may differ in them.
        below: dict[str, object] = {
            "the base": [base.content_id, options_like(base.image), request.arch],
            # File names, not keys: a layer rebuilt under the same key may come out different.
            "an earlier step": [path.stem for path in self.stack.images[1:]],
        }
        return layer_key(
            request, self.step, self.inputs, self.runner.plan.tree, below, self.versions
        )

    def _find(self) -> Layer | None:
        entry = self.cached.newest(self._is_usable)
        if entry is None:
            return None
        report.note(f"reusing the layer of {self.step.name}")
        return Layer(self.step.name, entry, reused=True)

    def _is_usable(self, entry: Entry) -> bool:
        return self._bounds_hold(entry) and self.stack.may_hold(
            Layer(self.step.name, entry, reused=True)
        )

    def _bounds_hold(self, entry: Entry) -> bool:
        return meets_version_bounds(self.inputs.source_wheels, entry.stamp.version_bounds or ())

    def _build(self, claim: Claim) -> Layer:
        if why := self._rebuild_reason():
            report.note(f"{self.step.name} runs again: {why}")
        with make_layer(self.stack, self.group, self.key, claim) as made:
            self.runner.leaks.require_clean(made.changes)
            entry = self._publish(made, claim)
        return Layer(self.step.name, entry, reused=entry.stamp.is_empty)

    def _publish(self, made: NewLayer, claim: Claim) -> Entry:
        key = self.key.key
        stamp = replace(
            made.stamp,
            inputs=self.key.parts,
            install_options=self.key.install_options,
            project=self.project,
            key=self.runner.request.key,
        )
        if not self._urls_are_unchanged():
            # A URL changed during the install, so no later build may find this layer.
            key = digest(unique())
            stamp = replace(stamp, install_options=None)
        slot = self.stack.cache.new_layer(key, self.key.name_prefix)
        with staging(claim) as staged, report.step("pack dependencies"):
            staged.require_ours()
            with staged.syncing():
                self.stack.pack(made.changes, staged.path)
                checksum = staged.hash_packed()
            staged.seal(slot, stamp, checksum)
            publish(staged, slot)
        entry = use(self.stack.cache, slot)
        if entry is None:
            message = f"the layer under {slot.path} was removed during the build; try again"
            raise Failure(Cause.CHANGED, message)
        return entry

    def _rebuild_reason(self) -> str:
        """Explain the rebuild by comparing with this project's most similar layer, if any."""
        recent = recent_layers(self.stack.cache, self.key.step_identity)
        earlier = [entry for entry in recent if entry.stamp.project == self.project]
        changes = [self.key.changes_since(entry.stamp.inputs or {}) for entry in earlier]
        if not changes:
            return ""
        if self.runner.request.settings.refresh:
            return "asked for with --refresh"
        fewest = min(changes, key=len)
        if fewest:
            return describe_changes(fewest)
        if not all(map(self._bounds_hold, earlier)):
            return "its packages need another version of the source's own"
        if self.cached.has_expired:
            return "its layer is older than --deps-max-age"
        return ""
