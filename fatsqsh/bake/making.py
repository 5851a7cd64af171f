"""Performs a shared step. For requirements, only as far as they differ from an earlier layer's."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.kept_wheels import KeptWheels
from fatsqsh.bake.layer_key import LayerKey
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import recent_layers
from fatsqsh.cache.marks import use
from fatsqsh.guest.builder.amend import BELOW, Amend
from fatsqsh.guest.builder.difference import Difference
from fatsqsh.guest.builder.resolving import InstallAndTell, Resolve
from fatsqsh.guest.groups import Group
from fatsqsh.guest.installing.dependencies import InstallRequirements
from fatsqsh.guest.resolved import Resolved
from fatsqsh.guest.steps import Action
from fatsqsh.model.manifest import Stamp
from fatsqsh.runtime.protocol import Mount
from fatsqsh.runtime.roots import Root, lower_view
from fatsqsh.support import report

# Each difference is one more mount for every job.
_MOST_DIFFERENCES = 4


class Made(NamedTuple):
    changes: Path  # to be packed
    stamp: Stamp


class _Start(NamedTuple):
    earlier: Layer
    difference: Difference


def make_layer(
    stack: Stack, group: Group, key: LayerKey, claim: Claim
) -> AbstractContextManager[Made]:
    action = group.steps[0].action
    if isinstance(action, InstallRequirements):
        return _Requirements(stack, group, action, key).made(claim)
    return _from_nothing(stack, group)


@contextmanager
def _from_nothing(stack: Stack, group: Group, mounts: Sequence[Mount] = ()) -> Iterator[Made]:
    name = group.steps[0].name
    spent_before = report.seconds_in(name)
    with stack.mounted() as root:
        answer = stack.runner.perform(root, group, mounts)
        seconds = report.seconds_in(name) - spent_before
        stamp = Stamp(install_seconds=seconds, demands=answer.demands, resolved=answer.resolved)
        yield Made(root.changes, stamp)
    stack.runner.discard(root)


class _Requirements:
    def __init__(
        self, stack: Stack, group: Group, action: InstallRequirements, key: LayerKey
    ) -> None:
        self.stack = stack
        self.runner = stack.runner
        self.group = group
        self.name = group.steps[0].name
        self.action = action
        self.key = key
        self.wheels = KeptWheels(stack.runner, stack.cache, key.of_wheels)

    @contextmanager
    def made(self, claim: Claim) -> Iterator[Made]:
        start = self._nearest_start()
        if start and start.difference.is_empty:
            report.note(f"{self.name} comes to the same packages; nothing is installed")
            yield self._unchanged(start)
            return
        if start:
            with self.stack.mounted(*start.earlier.images) as root:
                made = self._amended(root, start)
                if made:
                    yield made
            self.runner.discard(root)
            if made:
                return
        group = self._performing(InstallAndTell(self.action))
        with _from_nothing(self.stack, group, [self.wheels.mount]) as made:
            self.wheels.save(claim, made.stamp.resolved or ())
            yield made

    def _nearest_start(self) -> _Start | None:
        candidates = self._candidates()
        if not candidates:
            return None
        wanted = self._resolve()
        if wanted is None:
            return None
        starts = []
        for entry in candidates:
            difference = Difference.between(entry.stamp.resolved or (), wanted)
            earlier = Layer(self.name, entry, reused=True)
            if difference.is_empty or len(earlier.supports) <= _MOST_DIFFERENCES:
                starts.append(_Start(earlier, difference))
        starts.sort(key=_distance)
        for start in filter(_is_worth_amending, starts):
            cache = self.stack.cache
            if whole := use(cache, cache.layer(start.earlier.entry.path.stem)):
                return start._replace(earlier=start.earlier._replace(entry=whole))
        report.note(f"{self.name}: installing everything, because no earlier layer is near enough")
        return None

    def _candidates(self) -> list[Entry]:
        """The layers of this step that differ from the wanted one in named packages alone."""
        if self.runner.request.settings.refresh:
            return []
        entries = recent_layers(self.stack.cache, self.key.branch)
        return [
            one for one in entries if one.stamp.setting == self.key.setting and one.stamp.resolved
        ]

    def _resolve(self) -> Sequence[Resolved] | None:
        name = f"{self.name} resolution"
        step = self.group.steps[0]._replace(
            name=name, action=Resolve(self.action), uses_source_dir=False
        )
        with self.stack.mounted() as root:
            answer = self.runner.perform(
                root, self.group._replace(steps=(step,)), [self.wheels.mount]
            )
        self.runner.performed.discard(name)  # a job on the base would not spend that time
        self.runner.discard(root)
        return answer.resolved

    def _unchanged(self, start: _Start) -> Made:
        """An empty layer, which only leads from the new key and time to the earlier layer."""
        nothing = Path(tempfile.mkdtemp(prefix="nothing-", dir=self.runner.work))
        stamp = _stamp_on(start, start.earlier.entry.stamp.demands)
        return Made(nothing, stamp._replace(is_empty=True))

    def _amended(self, root: Root, start: _Start) -> Made | None:
        report.note(f"{self.name}: installing only the difference, {start.difference}")
        group = self._performing(Amend(self.action, start.difference), uses_source_dir=False)
        below = lower_view(root, len(self.stack.images))
        answer = self.runner.perform(root, group, [Mount(str(below), BELOW)])
        if answer.resolved is None:
            report.note(f"{self.name}: installing everything, because {answer.why_inexact}")
            return None
        return Made(root.changes, _stamp_on(start, answer.demands))

    def _performing(self, action: Action, uses_source_dir: bool = True) -> Group:
        step = self.group.steps[0]._replace(action=action, uses_source_dir=uses_source_dir)
        return self.group._replace(steps=(step,))


def _distance(start: _Start) -> tuple[int, int, int]:
    difference = start.difference
    return len(difference.names), len(difference.relabelled), len(start.earlier.supports)


def _is_worth_amending(start: _Start) -> bool:
    """A source package is not added, since its build could see the earlier layer's packages."""
    difference = start.difference
    if not all(package.is_plain_wheel for package in difference.added):
        return False
    kept = len(difference.wanted) - len(difference.added)
    return difference.is_empty or kept >= max(len(difference.added), len(difference.removed))


def _stamp_on(start: _Start, demands: Sequence[str] | None) -> Stamp:
    return Stamp(
        install_seconds=start.earlier.entry.stamp.install_seconds,
        demands=demands,
        resolved=start.difference.wanted,
        below=start.earlier.supports,
    )
