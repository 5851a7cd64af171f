"""Turns a recipe and an unpacked source into the steps that install them, in order.

    setup, requirements, each [[step]]   a layer each, which sees only its inputs
    source, projects, wheels, finish     with the commit
    check                                on the finished image

Once a step cannot be shared, the source is put in place, and the rest go with the commit.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fatsqsh.core.build_records import CheckoutOrigin
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import MOUNTED_TREE
from fatsqsh.core.install import Install, StepTable
from fatsqsh.guest.projects import (
    declared_metadata,
    version_variables,
)
from fatsqsh.guest.steps import (
    NO_COMMANDS,
    Action,
    AskBackend,
    Group,
    Inputs,
    InstallRequirements,
    InstallWheels,
    PlaceSource,
    RunCommands,
    Stage,
    Step,
)
from fatsqsh.guest.wheels import Wheel, read_wheel
from fatsqsh.plan.actions import (
    ProjectLine,
    find_projects,
    locked_project,
    only_projects,
    read_requirements,
    without_projects,
)
from fatsqsh.plan.defaults import is_detected, with_defaults
from fatsqsh.plan.detect import find_requirement_files, find_wheels
from fatsqsh.plan.inputs import (
    NamedFiles,
    NotShared,
    RequirementPaths,
    files_under,
    find_inputs,
    named_files,
)
from fatsqsh.plan.unfollowed import Followed, require_all_followed, unfollowed

_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


class Plan:
    """The steps for one source. The constructor raises InstallError for a faulty source."""

    def __init__(
        self,
        tree: Path,
        install: Install,
        passed: Mapping[str, str],
        checkout: CheckoutOrigin | None = None,
        has_ignored_files: bool = False,
        places_source: bool = True,
    ) -> None:
        """`has_ignored_files` says that `tree` has files that git ignores, which no build sees.

        Without `places_source`, a Dockerfile has done the work, and `install` may be empty.
        """
        self.tree = tree
        self.places_source = places_source
        must_follow_all = is_detected(install) and not has_ignored_files
        self.install = install = with_defaults(tree, install, is_checkout=checkout is not None)
        self.checkout = checkout
        self.git = checkout and checkout.git
        self.wheels = tuple(read_wheel(tree, path) for path in find_wheels(tree, install.wheels))
        self.passed = {name: passed.get(name, "") for name in install.passed_names}
        # Each project's metadata from its build backend. None if the backend failed.
        self.metadata: dict[str, Wheel | None] = {}
        # The requirements and packages of [install] itself, which come before every [[step]].
        self.top_requirements = read_requirements(
            tree, StepTable("requirements", install.requirements, install.packages)
        )
        if must_follow_all:
            require_all_followed(tree, install, self.top_requirements.groups[0], self.wheels)
        if places_source:
            self._require_work()
        # A first pass finds the plan's errors, and the files it follows, before any step runs.
        trial = _PlanPass(self)
        for _ in trial.steps():
            pass
        self.projects = trial.followed.projects  # their directories
        self.requirement_files = trial.followed.requirement_files
        self.notes = list(unfollowed(tree, install, trial.followed))  # for the user

    def steps(self) -> Iterator[Step]:
        """Perform each step before taking the next, and pass Stage.METADATA results to `learn`."""
        return _PlanPass(self).steps()

    def learn(self, step: Step, project: Wheel | None) -> None:
        assert isinstance(step.action, AskBackend)
        self.metadata[step.action.directory] = project

    def _require_work(self) -> None:
        install = self.install
        if self.wheels or install.setup or install.packages or install.steps or install.finish:
            return
        if find_requirement_files(self.tree, install.requirements):
            return
        raise InstallError(
            Cause.RECIPE,
            "the tarball or checkout has no requirements.txt, requirements-dev.txt or wheel; "
            "name its files in a recipe",
        )


class _PlanPass:
    """One pass over a plan's steps. A build that switches to another method starts a new pass."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tree = plan.tree
        self.install = plan.install
        self.source_wheels = plan.wheels
        self.source_is_placed = False
        self.projects: list[Step] = []  # project installs that wait until the source is placed
        self.followed = Followed()
        self.followed.has_wheels = bool(plan.wheels)
        self.times_named: Counter[str] = Counter()

    def steps(self) -> Iterator[Step]:
        install = self.install
        if install.setup:
            inputs = Inputs(install.setup, {"setup": install.setup})
            setup = self._step(StepTable("setup"), RunCommands(install.setup, "/"), inputs)
            yield setup._replace(uses_source_dir=False)
        wanted = [
            (wheel.name, "")
            for wheel in self.source_wheels
            if install.wheel_deps and wheel.requires
        ]
        if wanted or self.plan.top_requirements.entries():
            first = self.plan.top_requirements._replace(wanted=tuple(wanted))
            yield from self._requirements(StepTable("requirements"), first, in_step=False)
        for table in install.steps:
            with _errors_prefixed(table):
                yield from self._steps_of_table(table)
        yield from self._place_source()
        if self.plan.wheels:
            yield self._step(StepTable("wheels"), InstallWheels(self.plan.wheels))
        if install.finish:
            yield self._step(StepTable("finish"), RunCommands(install.finish, install.source_dir))
        if install.check:
            check = self._step(StepTable("check"), RunCommands(install.check, install.source_dir))
            yield check._replace(stage=Stage.CHECK)

    def _step(self, table: StepTable, action: Action, inputs: Inputs | None = None) -> Step:
        env = dict(self.install.env + table.env)
        named = self._named_files(env, asks_metadata=isinstance(action, AskBackend))
        step = Step(self._unique(table.name), Stage.COMMIT, action, {**env, **named.variables})
        if inputs is None or self.source_is_placed:
            return step
        files = {*inputs.files, *find_inputs(self.tree, table.inputs)}
        files.update(files_under(self.tree, named.files))
        return step._replace(stage=Stage.LAYER, inputs=inputs._replace(files=tuple(sorted(files))))

    def _named_files(self, env: Mapping[str, str], asks_metadata: bool) -> NamedFiles:
        """AskBackend runs before the source is in place, so its paths point into MOUNTED_TREE."""
        variables = {name: self.plan.passed[name] for name in self.install.pass_env}
        known_tops = [self.install.source_dir]
        if self.plan.checkout:
            known_tops.append(self.plan.checkout.directory)
        top = MOUNTED_TREE if asks_metadata else self.install.source_dir
        return named_files(self.tree, {**variables, **env}, known_tops, top)

    def _unique(self, name: str) -> str:
        """Number a repeated step name: "project", then "project 2", and so on."""
        self.times_named[name] += 1
        if self.times_named[name] == 1:
            return name
        return f"{name} {self.times_named[name]}"

    def _place_source(self, why_early: str = "") -> Iterator[Step]:
        if not self.source_is_placed:
            self.source_is_placed = True
            action = PlaceSource(self.plan.wheels, links_git=bool(self.plan.git))
            step = self._step(StepTable("source"), action)
            if not self.plan.places_source:
                step = step._replace(name="inventory", action=NO_COMMANDS)
            yield step._replace(note=why_early)
        while self.projects:
            yield self.projects.pop(0)

    def _steps_of_table(self, table: StepTable) -> Iterator[Step]:
        if table.run:
            commands = RunCommands(table.run, self.install.source_dir)
            yield self._step(table, commands, Inputs(table.run, {"run": table.run}))
        elif table.project and (locked := locked_project(self.tree, table)):
            # A later step that needs one of these projects must not look for it on the index.
            members = [declared_metadata(self.tree, path) for path in locked.directories]
            self.source_wheels += tuple(filter(None, members))
            self.followed.projects.update(locked.directories)
            self.followed.locked.update([locked.lock.root, *locked.directories])
            yield self._step(table, locked.dependencies, locked.inputs)
            yield from self._add_project(table, locked.project, locked.directories)
        else:
            yield from self._requirements(table, read_requirements(self.tree, table), in_step=True)

    def _requirements(
        self, table: StepTable, requirements: InstallRequirements, in_step: bool
    ) -> Iterator[Step]:
        requirements = requirements._replace(source_wheels=self.source_wheels)
        projects = find_projects(self.tree, requirements, in_step)
        self.followed.projects.update(project.directory for project in projects)
        self.followed.requirement_files |= {one.file for one in requirements.entries() if one.file}
        metadata = {}
        for project in projects:
            yield from self._ask_backend_if_needed(table, requirements, project)
            if wheel := self._metadata_of(project):
                metadata[project.directory] = wheel
        known = [project for project in projects if project.directory in metadata]
        action = without_projects(requirements, known, metadata)
        try:
            inputs = self._inputs(table, action, [one for one in projects if one not in known])
        except NotShared as why:
            yield from self._stop_sharing(table, str(why))
            inputs = None
        self.source_wheels = action.source_wheels
        step = self._step(table, action, inputs)
        if inputs is None and len(known) < len(projects):
            step = self._with_versions(step, [project.directory for project in projects])
        yield step
        if known:
            directories = [project.directory for project in known]
            projects_only = only_projects(self.tree, requirements, known, in_step)
            yield from self._add_project(table, projects_only, directories)

    def _stop_sharing(self, table: StepTable, why: str) -> Iterator[Step]:
        return self._place_source(f"not sharing {table.name} or what follows it: {why}")

    def _add_project(
        self, table: StepTable, action: Action, directories: Sequence[str]
    ) -> Iterator[Step]:
        step = self._step(table._replace(name="project"), action)
        self.projects.append(self._with_versions(step, directories))
        if self.source_is_placed:
            yield from self._place_source()

    def _with_versions(self, step: Step, directories: Sequence[str]) -> Step:
        """Add the variables that give projects a version. The recipe's variables override them."""
        git = self.plan.git
        variables = {}
        for directory in directories:
            variables.update(version_variables(self.tree, directory, git))
        versions = {name: variables[name] for name in variables if name not in self.plan.passed}
        if git and git.is_top:
            return step._replace(env_without_git=versions)
        return step._replace(env={**versions, **step.env})

    def _metadata_of(self, project: ProjectLine) -> Wheel | None:
        declared = declared_metadata(self.tree, project.directory)
        return declared or self.plan.metadata.get(project.directory)

    def _ask_backend_if_needed(
        self, table: StepTable, action: InstallRequirements, project: ProjectLine
    ) -> Iterator[Step]:
        if self._metadata_of(project) or project.directory in self.plan.metadata:
            return
        ask_backend = AskBackend(project.directory, action.options_for_builds(), action.args)
        step = self._step(table._replace(name="metadata"), ask_backend)
        yield self._with_versions(step, [project.directory])._replace(stage=Stage.METADATA)

    def _inputs(
        self, table: StepTable, action: InstallRequirements, unknown: Sequence[ProjectLine]
    ) -> Inputs:
        if unknown:
            raise NotShared(
                unknown[0].entry.directive, "is a project whose dependencies pip could not tell"
            )
        variables = {**self.plan.passed, **dict(self.install.env + table.env)}
        read = RequirementPaths(self.tree, action.directory, variables)
        read.add(action.possible_entries())
        # Logins are left out of the key, so that a new token does not rebuild the layer.
        lines = []
        by_file: dict[str, list[object]] = {}
        for entry in action.entries():
            line = (_LOGIN.sub("", str(entry.directive)), entry.is_constraint)
            lines.append(line)
            by_file.setdefault(entry.file or "packages", []).append(line)
        source_requirements = [action.own_requirements(), action.wanted]
        return Inputs(
            identity=[lines, list(map(len, action.groups)), action.args, source_requirements],
            parts={
                **by_file,
                "args": action.args,
                "what the source's own packages require": source_requirements,
            },
            files=files_under(self.tree, read.paths),
            source_wheels=action.source_wheels,
        )


@contextmanager
def _errors_prefixed(table: StepTable) -> Iterator[None]:
    try:
        yield
    except InstallError as error:
        raise InstallError(error.cause, f"{table.name}: {error}") from None


def group_steps(steps: Iterable[Step]) -> Iterator[Group]:
    """Lazy, because the steps after a Stage.METADATA step depend on that step's result."""
    follows_source = False
    for members, completes_image in _divide(steps):
        group = Group(members, follows_source, completes_image)
        yield group
        follows_source = follows_source or group.works_in_source


def _divide(steps: Iterable[Step]) -> Iterator[tuple[tuple[Step, ...], bool]]:
    waiting: list[Step] = []
    for step in steps:
        # Commands may change the image's profile, which only the next container reads.
        if waiting and (
            step.stage is not Stage.COMMIT or isinstance(waiting[-1].action, RunCommands)
        ):
            yield tuple(waiting), step.stage is Stage.CHECK
            waiting = []
        if step.stage is Stage.COMMIT:
            waiting.append(step)
        else:
            yield (step,), False
    if waiting:
        yield tuple(waiting), True
