"""The layers of the shared steps: found in the cache, or built and published there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

from fatsqsh.bake.layer_key import LayerKey, describe_changes, layer_key
from fatsqsh.bake.making import Made, make_layer
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry, fits_in_a_stamp
from fatsqsh.cache.layers import Layers, recent_layers
from fatsqsh.cache.layout import unique
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.groups import Group
from fatsqsh.guest.inputs import Inputs
from fatsqsh.guest.installing.dependencies import meets_demands
from fatsqsh.guest.steps import Stage, Step
from fatsqsh.model.key import digest
from fatsqsh.sources.remote_versions import Unanswered, remote_versions
from fatsqsh.squashfs.options import options_like
from fatsqsh.support import report
from fatsqsh.support.errors import Failure


def add_shared_steps(
    stack: Stack, on_layer: Callable[[Layer], None] | None = None
) -> Iterator[Group]:
    """Add a layer for each step while they can be shared. Returns the rest of the plan."""
    groups = stack.runner.groups()
    for group in groups:
        if group.stage is Stage.QUESTION:
            with stack.mounted() as root:
                stack.runner.perform(root, group)
            continue
        layer = _layer_of(stack, group)
        if layer is None:
            return chain([group], groups)
        stack.layers.append(layer)
        if on_layer:
            on_layer(layer)
    return groups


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
        self.versions = self._ask_servers()
        self.key = self._key()
        settings = self.runner.request.settings
        self.cached = Layers(stack.cache, self.key.key, settings.deps_max_age, settings.refresh)

    def find_or_build(self) -> Layer | None:
        layer = self._find()
        if layer or not self.stack.builds_layers:
            return layer
        return one_at_a_time(self.stack.cache, self.cached.claim_name, self._find, self._build)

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
            "an earlier step": [path.stem for path in self.stack.images[1:]],
        }
        return layer_key(
            request, self.step, self.inputs, self.runner.plan.tree, outside, self.versions
        )

    def _find(self) -> Layer | None:
        entry = self.cached.newest(self._suits)
        if entry is None:
            return None
        report.note(f"reusing the layer of {self.step.name}, {entry.path.stem}")
        return Layer(self.step.name, entry, reused=True)

    def _suits(self, entry: Entry) -> bool:
        return meets_demands(self.inputs.own, entry.stamp.demands or ())

    def _build(self, claim: Claim) -> Layer:
        if why := self._why_again():
            report.note(f"{self.step.name} runs again: {why}")
        with make_layer(self.stack, self.group, self.key, claim) as made:
            self.runner.leaks.require_clean(made.changes)
            entry = self._publish(made, claim)
        return Layer(self.step.name, entry, reused=bool(entry.stamp.is_empty))

    def _publish(self, made: Made, claim: Claim) -> Entry:
        key = self.key.key
        stamp = made.stamp._replace(inputs=self.key.parts, setting=self.key.setting)
        if not self._servers_say_the_same():
            # We cannot tell what it got, so it serves this build alone.
            key = digest(unique())
            stamp = stamp._replace(setting=None)
        if not fits_in_a_stamp(stamp):
            stamp = stamp._replace(resolved=None)
        slot = self.stack.cache.new_layer(key, self.key.branch)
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

    def _why_again(self) -> str:
        """By the most similar layer that this step has had. Nothing if it has had none."""
        earlier = recent_layers(self.stack.cache, self.key.family)
        changes = [self.key.changes_since(entry.stamp.inputs or {}) for entry in earlier]
        if not changes:
            return ""
        if self.runner.request.settings.refresh:
            return "asked for with --refresh"
        fewest = min(changes, key=len)
        if "the base" in fewest and len(fewest) > 2:
            return ""  # those are another project's layers, whose step has the same name
        if fewest:
            return describe_changes(fewest)
        if not all(map(self._suits, earlier)):
            return "its packages need another version of the source's own"
        return "its layer is older than --deps-max-age"
