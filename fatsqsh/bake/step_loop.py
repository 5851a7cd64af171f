"""The loop over a plan's steps. A shared step's layer is found in the cache, or built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.commit_layer import CommitLayers
from fatsqsh.bake.layer_key import layer_key
from fatsqsh.bake.new_layer import make_layer
from fatsqsh.bake.shared_layer import NewLayer, SharedLayer
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.entry import Entry
from fatsqsh.container.roots import Root
from fatsqsh.core import report
from fatsqsh.guest.steps import Group, Inputs, Stage, Step
from fatsqsh.guest.wheels import meets_version_bounds
from fatsqsh.sources.remote_versions import Unanswered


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
    runner.source.result()  # a bad tarball should not cost minutes of unpacking
    checks = []
    with stack.opened():
        if dockerfile := runner.request.dockerfile:
            from fatsqsh.bake.dockerfile.stages import build_dockerfile  # no other build needs it

            build_dockerfile(stack, dockerfile)
            on_layer(stack.images[1:])
        for group in runner.groups():
            if group.stage is Stage.CHECK:
                checks.append(group)
            elif stack.root:
                runner.perform(stack.root, group)
            elif group.stage is Stage.METADATA:
                with stack.mounted() as throwaway_root:
                    runner.perform(throwaway_root, group)
            elif layer := _layer_of(stack, group):
                stack.add(layer)
                on_layer(layer.images)
            else:
                runner.perform(stack.own_root(CommitLayers(stack).latest()), group)
        commit_root = stack.own_root()
        runner.leaks.require_clean(commit_root.changes, written_since=stack.unpacked_at)
        yield Installed(commit_root, checks)
    if not stack.why_plain:
        runner.discard(commit_root)


def _layer_of(stack: Stack, group: Group) -> Layer | None:
    step = group.steps[0]
    if step.inputs is None:
        return None
    try:
        return _StepLayer(stack, group, step, step.inputs).find_or_build()
    except Unanswered as why:
        report.note(f"not sharing {step.name} or what follows it: {why}")
        return None


class _StepLayer(SharedLayer):
    def __init__(self, stack: Stack, group: Group, step: Step, inputs: Inputs) -> None:
        runner = stack.runner
        self._group = group
        self._step = step
        self._inputs = inputs
        versions = runner.urls.ask(step)
        tree = runner.plan.tree
        key = layer_key(runner.request, step, inputs, tree, stack.identity(), versions)
        super().__init__(stack, step.name, key, versions, runner.request.settings.deps_max_age)

    @contextmanager
    def made(self, claim: Claim) -> Iterator[NewLayer]:
        with make_layer(self.stack, self._group, self.key, claim) as made:
            self.runner.leaks.require_clean(made.changes)
            yield made

    def ask_urls(self) -> Mapping[str, str]:
        return self.runner.urls.ask(self._step)

    def objection_to(self, entry: Entry) -> str:
        if meets_version_bounds(self._inputs.source_wheels, entry.stamp.version_bounds or ()):
            return ""
        return "its packages need another version of the source's own"
