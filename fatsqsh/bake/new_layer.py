"""Builds a step's layer, and keeps the wheels that pip compiled for it.

Where possible, a requirements step installs only its difference from an earlier layer.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from packaging.utils import parse_wheel_filename

from fatsqsh.bake import build_caches
from fatsqsh.bake.layer_key import LayerKey
from fatsqsh.bake.shared_layer import NewLayer
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.directory import Cache, read_json
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import recent_layers
from fatsqsh.cache.marks import use
from fatsqsh.container.roots import Root, lower_view
from fatsqsh.core import report
from fatsqsh.core.build_records import Resolved
from fatsqsh.core.constants import (
    DOWNLOADS,
    PIP_CACHE,
    PIP_DOWNLOADS,
    ROOT_WITHOUT_LAYER,
    WHEELS_HAVE_EXPIRED,
)
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import modified
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.manifest import Stamp
from fatsqsh.guest.exchange import BuildAnswer
from fatsqsh.guest.steps import (
    Action,
    Amend,
    Group,
    InstallAndReport,
    InstallRequirements,
    PackageDifference,
    Resolve,
)
from fatsqsh.sources.remote_versions import step_variables

# Limits how many differences are stacked on a layer, since each is one more mount for every job.
_MAX_DIFFERENCES = 4


class _StartingPoint(NamedTuple):
    earlier: Layer
    difference: PackageDifference


def make_layer(
    stack: Stack, group: Group, key: LayerKey, claim: Claim
) -> AbstractContextManager[NewLayer]:
    action = group.steps[0].action
    if isinstance(action, InstallRequirements):
        return _RequirementsLayer(stack, group, action, key).made(claim)
    return _from_scratch(stack, group)


@contextmanager
def _from_scratch(stack: Stack, group: Group, mounts: Sequence[Mount] = ()) -> Iterator[NewLayer]:
    name = group.steps[0].name
    spent_before = report.seconds_in(name)
    with stack.mounted() as root:
        answer = stack.runner.perform(root, group, mounts)
        seconds = report.seconds_in(name) - spent_before
        stamp = Stamp(
            install_seconds=seconds, version_bounds=answer.version_bounds, resolved=answer.resolved
        )
        yield NewLayer(root.changes, stamp)
    stack.runner.discard(root)


class _RequirementsLayer:
    def __init__(
        self, stack: Stack, group: Group, action: InstallRequirements, key: LayerKey
    ) -> None:
        self.stack = stack
        self.runner = stack.runner
        self.group = group
        self.name = group.steps[0].name
        self.action = action
        self.key = key
        self.wheels = KeptWheels(stack.runner, stack.cache, key.wheels_key, group.steps[0].env)

    @contextmanager
    def made(self, claim: Claim) -> Iterator[NewLayer]:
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
        group = self._group_with(InstallAndReport(self.action))
        with _from_scratch(self.stack, group, [self.wheels.mount]) as made:
            self.wheels.save(claim, made.stamp.resolved or ())
            yield made

    def _nearest_start(self) -> _StartingPoint | None:
        candidates = self._candidates()
        if not candidates:
            return None
        wanted = self._resolve()
        if wanted is None:
            return None
        starts = []
        for entry in candidates:
            difference = PackageDifference.between(entry.stamp.resolved or (), wanted)
            earlier = Layer(self.name, entry, reused=True)
            if difference.is_empty or len(earlier.lower_images) <= _MAX_DIFFERENCES:
                starts.append(_StartingPoint(earlier, difference))
        starts.sort(key=_distance)
        for start in filter(_is_worth_amending, starts):
            cache = self.stack.cache
            found = use(cache, cache.layer(start.earlier.entry.path.stem))
            if found and self.stack.may_hold(earlier := start.earlier._replace(entry=found)):
                return start._replace(earlier=earlier)
        report.note(f"{self.name}: installing everything, because no earlier layer is near enough")
        return None

    def _candidates(self) -> list[Entry]:
        """This step's cached layers whose inputs differ only in packages required by name."""
        if self.runner.request.settings.refresh:
            return []
        entries = recent_layers(self.stack.cache, self.key.name_prefix)
        return [
            entry
            for entry in entries
            if entry.stamp.install_options == self.key.install_options and entry.stamp.resolved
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

    def _unchanged(self, start: _StartingPoint) -> NewLayer:
        """An empty layer that points to the earlier layer, giving it a new key and build time."""
        empty_dir = Path(tempfile.mkdtemp(prefix="nothing-", dir=self.runner.work))
        stamp = _stamp_on(start, start.earlier.entry.stamp.version_bounds)
        return NewLayer(empty_dir, replace(stamp, is_empty=True))

    def _amended(self, root: Root, start: _StartingPoint) -> NewLayer | None:
        report.note(f"{self.name}: installing only the difference, {start.difference}")
        group = self._group_with(Amend(self.action, start.difference), uses_source_dir=False)
        below = lower_view(root, len(self.stack.images))
        try:
            answer = self.runner.perform(root, group, [Mount(str(below), ROOT_WITHOUT_LAYER)])
        except Failure as failure:  # for example, the difference removed pip itself
            answer = BuildAnswer(why_inexact=f"the difference failed ({failure})")
        if answer.resolved is None:
            report.note(f"{self.name}: installing everything, because {answer.why_inexact}")
            return None
        return NewLayer(root.changes, _stamp_on(start, answer.version_bounds))

    def _group_with(self, action: Action, uses_source_dir: bool = True) -> Group:
        step = self.group.steps[0]._replace(action=action, uses_source_dir=uses_source_dir)
        return self.group._replace(steps=(step,))


def _distance(start: _StartingPoint) -> tuple[int, int, int]:
    difference = start.difference
    return len(difference.names), len(difference.relabelled), len(start.earlier.lower_images)


def _is_worth_amending(start: _StartingPoint) -> bool:
    """Only a small difference of plain wheels: a source build could see the earlier packages."""
    difference = start.difference
    if not all(package.is_plain_wheel for package in difference.added):
        return False
    kept = len(difference.wanted) - len(difference.added)
    return difference.is_empty or kept >= max(len(difference.added), len(difference.removed))


def _stamp_on(start: _StartingPoint, version_bounds: Sequence[str] | None) -> Stamp:
    return Stamp(
        install_seconds=start.earlier.entry.stamp.install_seconds,
        version_bounds=version_bounds,
        resolved=start.difference.wanted,
        below=start.earlier.lower_images,
    )


class KeptWheels:
    """pip's wheel cache, stored under a key for the variables and layers it was compiled on.

    pip finds a wheel by its source's URL, so each source is first checked against that URL.
    """

    def __init__(self, runner: StepRunner, cache: Cache, key: str, env: Mapping[str, str]) -> None:
        self._runner = runner
        self._cache = cache
        self._key = key
        directory = Path(tempfile.mkdtemp(prefix="pip-cache-", dir=runner.work))
        for name in PIP_DOWNLOADS:  # where the link dangles, pip caches no downloads
            (directory / name).symlink_to(f"{DOWNLOADS}/{name}")
        self.mount = Mount(str(directory), PIP_CACHE, writable=True)
        self._directory = directory / "wheels"
        self._restore()
        self._drop_outdated(step_variables(runner.request, env))
        self._restored = self._wheels_with_times()

    def save(self, claim: Claim, resolved: Sequence[Resolved]) -> None:
        """Keep the wheels of these packages, if any of them is new."""
        names = {package.name for package in resolved}
        for wheel in self._wheels():
            if wheel.exists() and not _is_worth_keeping(wheel, names):
                shutil.rmtree(wheel.parent)
        if self._wheels_with_times() <= self._restored:
            return
        try:
            build_caches.store(self._runner, claim, self._key, self._directory)
        except (Failure, OSError) as error:  # the image is complete without the kept wheels
            report.note(f"not keeping the wheels that were compiled: {error}")

    def _restore(self) -> None:
        entry = build_caches.restore(self._runner, self._cache, self._key, self._directory)
        if entry is None:
            return
        age = self._cache.read_clock() - modified(entry.path)
        if age >= self._runner.request.settings.deps_max_age:
            self._directory.with_name(WHEELS_HAVE_EXPIRED).touch()

    def _drop_outdated(self, variables: Mapping[str, str]) -> None:
        seconds = self._runner.request.settings.network_timeout
        for directory in {wheel.parent for wheel in self._wheels()}:
            origin = read_json(directory / "origin.json")
            if "vcs_info" in origin:  # pip keeps such a wheel only for a URL that names its commit
                continue
            from fatsqsh.sources.step_files import sha256_at  # most builds need no `requests`

            sha256 = sha256_at(str(origin.get("url")), variables, seconds)
            if not sha256 or sha256 not in str(origin.get("archive_info")):
                shutil.rmtree(directory)

    def _wheels(self) -> set[Path]:
        return set(self._directory.rglob("*.whl"))

    def _wheels_with_times(self) -> set[tuple[Path, int]]:
        """A wheel that is compiled again has its old path."""
        return {(wheel, wheel.stat().st_ctime_ns) for wheel in self._wheels()}


def _is_worth_keeping(wheel: Path, names: set[str]) -> bool:
    """Skip wheels of local files, which may change, and of URLs whose query may hold a token."""
    url = str(read_json(wheel.with_name("origin.json")).get("url", "file:"))
    if url.startswith("file:") or "?" in url:
        return False
    try:
        return parse_wheel_filename(wheel.name)[0] in names
    except ValueError:
        return False
