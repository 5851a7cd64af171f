"""The steps of an install as plain records. plan/ makes them, and perform.py performs them.

The name of an action's class is part of its layers' file names, so it must not change.
"""

from __future__ import annotations

import os
from enum import Enum, auto
from typing import Callable, Mapping, NamedTuple, Sequence, Union

from fatsqsh.core.build_records import Resolved
from fatsqsh.core.constants import STEP_PREFIX
from fatsqsh.core.install import StepTable
from fatsqsh.guest.requirements import Directive, Flag, RequirementLine, TargetKind, parse_target
from fatsqsh.guest.wheels import Wheel, dependencies, marker_may_hold

_NOT_FOR_BUILDS = (Flag.REQUIREMENT, Flag.EDITABLE, Flag.INCLUDE, Flag.REQUIRE_HASHES, Flag.UNKNOWN)


class Stage(Enum):
    """Where the result of a step ends up."""

    LAYER = auto()  # in a layer that several commits share
    COMMIT = auto()  # in the image of this commit alone
    METADATA = auto()  # in the plan, which needs a project's metadata to make the later steps
    CHECK = auto()  # nowhere: the step only tests the finished image


class Inputs(NamedTuple):
    identity: object  # the step's instructions as JSON; part of the layer's key
    parts: Mapping[str, object]  # the same instructions by name, to explain what changed
    files: tuple[str, ...] = ()  # from the top of the source, with links and empty directories
    source_wheels: tuple[Wheel, ...] = ()  # the source's packages, which the resolution saw


class Step(NamedTuple):
    name: str
    stage: Stage
    action: Action
    env: Mapping[str, str]  # the recipe's variables for this step
    inputs: Inputs | None = None  # of a step of Stage.LAYER
    uses_source_dir: bool = True
    note: str = ""  # shown to the user before the step runs
    env_without_git: Mapping[str, str] = {}  # projects' versions, if the image has no git to ask

    @property
    def announcement(self) -> str:
        """The line that the guest prints as the step begins."""
        return STEP_PREFIX + self.name.replace("step ", "", 1)


class RunCommands(NamedTuple):
    commands: tuple[str, ...]
    directory: str


NO_COMMANDS = RunCommands((), "/")  # its container only completes the image


class PlaceSource(NamedTuple):
    """Copies the source to source-dir. Wheels are large and removed later, so they are linked."""

    wheels: tuple[Wheel, ...]
    links_git: bool = False  # a checkout's .git is linked too, until the last step has run


class InstallWheels(NamedTuple):
    wheels: tuple[Wheel, ...]


class InstallRequirements(NamedTuple):
    groups: tuple[tuple[RequirementLine, ...], ...]  # the files' entries, and the recipe's
    source_wheels: tuple[Wheel, ...] = ()  # the source's packages, which count as installed
    # (source package, extra) pairs whose dependencies to install
    wanted: tuple[tuple[str, str], ...] = ()
    args: tuple[str, ...] = ()
    directory: str = "."  # where the installer runs, from the top of the source

    def own_requirements(self) -> list[object]:
        """The source packages' requirements. `meets_version_bounds` checks bounds among them.

        Those bounds are left out here, because every commit changes the packages' versions.
        """
        names = {wheel.name for wheel in self.source_wheels}
        return [
            (wheel.name, wheel.tag, [_unversioned(line, names) for line in wheel.requires])
            for wheel in self.source_wheels
        ]

    def possible_entries(self) -> list[RequirementLine]:
        """Every line that this action may install, whichever Python the image has."""
        return self.entries() + self.dependency_entries(self.source_wheels, marker_may_hold)

    def entries(self) -> list[RequirementLine]:
        return [entry for group in self.groups for entry in group]

    def options_for_builds(self) -> tuple[RequirementLine, ...]:
        """The option lines, such as indexes, that also apply to a package's build requirements."""
        return tuple(line for line in self.entries() if line.directive.flag not in _NOT_FOR_BUILDS)

    def dependency_entries(
        self, wheels: Sequence[Wheel], applies: Callable[[str, str], bool]
    ) -> list[RequirementLine]:
        """The dependencies of the `wanted` packages, and of source packages that a line names."""
        names = {wheel.name for wheel in wheels}
        wanted = list(self.wanted)
        for entry in self.entries():
            target = entry.target
            if not target or entry.is_constraint or not names_one_of(entry, names):
                continue
            if applies(target.marker, ""):
                wanted += [(target.name, extra) for extra in ("", *target.extras)]
        lines = dependencies(wheels, wanted, applies)
        return [RequirementLine(Directive(Flag.REQUIREMENT, line)) for line in lines]


def names_one_of(entry: RequirementLine, names: set[str]) -> bool:
    target = entry.target
    return target is not None and target.kind is TargetKind.NAME and target.name in names


def _unversioned(line: str, source_names: set[str]) -> object:
    target = parse_target(line)
    return (target.name, target.extras, target.marker) if target.name in source_names else line


class AskBackend(NamedTuple):
    """Has pip work out a project's metadata. It runs on a copy, and leaves nothing in the image."""

    directory: str
    options: tuple[RequirementLine, ...]
    args: tuple[str, ...]


class LockCheck(Enum):
    """Whether `uv lock --locked` checks, before an install, that uv.lock is up to date."""

    NONE = auto()
    # uv may have to build a project to learn its version, but the step lacks the project's code.
    # So a stale lock fails the step, and any other failure of the check is ignored.
    ATTEMPT = auto()
    STRICT = auto()  # any failure of the check fails the step


class Package(NamedTuple):
    name: str
    path: str = ""  # empty unless the package is local
    is_source_project: bool = False  # a workspace member or editable; installed with the commit
    is_virtual: bool = False  # only its dependencies are installed
    registry: str = ""  # the URL or the directory of its index


class Lock(NamedTuple):
    """A lock file and the projects that it covers. Every path starts at the top of the source."""

    path: str
    project: str
    root: str  # the root of the project's uv workspace, or else the project itself
    members: tuple[str, ...]  # workspace members, as pyproject.toml lists them now
    packages: tuple[Package, ...]

    @property
    def source_projects(self) -> list[Package]:
        return [package for package in self.packages if package.is_source_project]

    @property
    def indexes(self) -> list[str]:
        return sorted({package.registry for package in self.packages if "://" in package.registry})

    @property
    def wheel_directories(self) -> list[str]:
        """Local directories that served as an index."""
        local = {package.registry for package in self.packages} - {"", *self.indexes}
        return [os.path.join(self.root, path) for path in sorted(local)]


class Sync(NamedTuple):
    """Installs from a uv.lock, with `uv sync`."""

    lock: Lock
    table: StepTable
    check: LockCheck
    installs_projects: bool = False  # True: only the source's projects. False: all other packages


class InstallPylock(NamedTuple):
    lock: Lock
    table: StepTable
    installs_projects: bool = False  # True: only the source's projects. False: all other packages


class Resolve(NamedTuple):
    """Asks the installer which packages it would add, without installing them."""

    requirements: InstallRequirements


class InstallAndReport(NamedTuple):
    """Installs the requirements, and reports the packages if the installer can name them."""

    requirements: InstallRequirements


class PackageDifference(NamedTuple):
    """A package whose version or file has changed is both removed and added."""

    removed: tuple[Resolved, ...]
    added: tuple[Resolved, ...]
    relabelled: tuple[Resolved, ...]  # only `is_requested` has changed
    wanted: tuple[Resolved, ...]  # every package of the new resolution, changed or not

    @classmethod
    def between(cls, earlier: Sequence[Resolved], wanted: Sequence[Resolved]) -> PackageDifference:
        before = {_artifact(package): package for package in earlier}
        after = {_artifact(package): package for package in wanted}
        return cls(
            removed=tuple(before[artifact] for artifact in before if artifact not in after),
            added=tuple(after[artifact] for artifact in after if artifact not in before),
            relabelled=tuple(
                after[artifact]
                for artifact in after
                if before.get(artifact, after[artifact]) != after[artifact]
            ),
            wanted=tuple(wanted),
        )

    @property
    def names(self) -> set[str]:
        return {package.name for package in self.removed + self.added}

    @property
    def is_empty(self) -> bool:
        return not (self.removed or self.added or self.relabelled)

    def __str__(self) -> str:
        removed = [f"-{package.name} {package.version}" for package in self.removed]
        added = [f"+{package.name} {package.version}" for package in self.added]
        return ", ".join(removed + added) or "which packages are asked for by name"


def _artifact(package: Resolved) -> tuple[str, str, str]:
    return package.name, package.version, package.file


class Amend(NamedTuple):
    """Applies a difference to a layer. If `workspace.resolved` stays None, discard the root."""

    requirements: InstallRequirements
    difference: PackageDifference


Action = Union[
    RunCommands,
    PlaceSource,
    InstallRequirements,
    InstallWheels,
    AskBackend,
    Sync,
    InstallPylock,
    Resolve,
    InstallAndReport,
    Amend,
]


class Group(NamedTuple):
    """The steps of one container, which starts with the image's own variables and an empty /tmp.

    So only the root filesystem passes from one group to the next, as with a layer.
    """

    steps: tuple[Step, ...]
    follows_source: bool  # an earlier group has worked in source-dir
    completes_image: bool

    @property
    def stage(self) -> Stage:
        return self.steps[0].stage

    @property
    def visible_files(self) -> tuple[str, ...] | None:
        """The source files that this group may see. None means all of them."""
        if self.stage is Stage.CHECK:
            return ()  # a check sees only what is published
        inputs = self.steps[0].inputs
        return None if inputs is None else inputs.files

    @property
    def works_in_source(self) -> bool:
        return self.stage in (Stage.LAYER, Stage.COMMIT) and self.steps[0].uses_source_dir
