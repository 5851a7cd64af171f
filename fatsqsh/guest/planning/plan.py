"""Turns a recipe and an unpacked source into the steps that install them, in order.

    setup, requirements, each [[step]]   a layer each, which sees only its inputs
    source, projects, wheels, finish     with the commit
    check                                on the finished image

Once a step cannot be shared, the source is put in place, and the rest go with the commit.
"""

from __future__ import annotations

import re
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from fatsqsh.guest.detect import find_requirement_files, find_wheels
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.inputs import Inputs, files_under, find_inputs
from fatsqsh.guest.installing.dependencies import InstallRequirements
from fatsqsh.guest.locking.locks import locked_project
from fatsqsh.guest.planning.split import (
    ProjectLine,
    find_projects,
    only_projects,
    options_of,
    without_projects,
)
from fatsqsh.guest.planning.step_requirements import read_requirements
from fatsqsh.guest.projects import AskBackend, declared_metadata, version_variables
from fatsqsh.guest.recipe import Install, StepTable
from fatsqsh.guest.requirements.sharing import Needs, NotShared
from fatsqsh.guest.steps import Action, InstallWheels, PlaceSource, RunCommands, Stage, Step
from fatsqsh.guest.wheels import Wheel, read_wheel

_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


class Plan:
    """Making one raises an InstallError for what is wrong with the source, before anything runs."""

    def __init__(self, tree: Path, install: Install, passed: Mapping[str, str]) -> None:
        self.tree = tree
        self.install = install
        self.wheels = tuple(read_wheel(tree, path) for path in find_wheels(tree, install.wheels))
        self.passed = {name: passed.get(name, "") for name in install.passed_names}
        # What a project's build backend has said of it. None if it could not say.
        self.metadata: dict[str, Wheel | None] = {}
        self.first = read_requirements(
            tree, StepTable("requirements", install.requirements, install.packages)
        )
        self._require_work()
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[Step]:
        """Perform each before asking for the next, and `learn` from those of Stage.QUESTION."""
        return _Walk(self).steps()

    def learn(self, question: Step, project: Wheel | None) -> None:
        assert isinstance(question.action, AskBackend)
        self.metadata[question.action.directory] = project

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


class _Walk:
    """One pass over a plan. A build that changes its method makes a second."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tree = plan.tree
        self.install = plan.install
        self.own = plan.wheels
        self.source_is_placed = False
        self.projects: list[Step] = []  # that were split off, and wait for the source

    def steps(self) -> Iterator[Step]:
        install = self.install
        if install.setup:
            inputs = Inputs(install.setup, {"setup": install.setup})
            setup = self._step(StepTable("setup"), RunCommands(install.setup, "/"), inputs)
            yield setup._replace(uses_source_dir=False)
        wanted = [(wheel.name, "") for wheel in self.own if install.wheel_deps and wheel.requires]
        if wanted or self.plan.first.entries():
            first = self.plan.first._replace(wanted=tuple(wanted))
            yield from self._requirements(StepTable("requirements"), first, in_step=False)
        for table in install.steps:
            with _named(table):
                yield from self._table(table)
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
        if inputs is None or self.source_is_placed:
            return Step(table.name, Stage.COMMIT, action, env)
        files = sorted({*inputs.files, *find_inputs(self.tree, table.inputs)})
        return Step(table.name, Stage.LAYER, action, env, inputs._replace(files=tuple(files)))

    def _place_source(self, why_early: str = "") -> Iterator[Step]:
        if not self.source_is_placed:
            self.source_is_placed = True
            step = self._step(StepTable("source"), PlaceSource(self.plan.wheels))
            yield step._replace(note=why_early)
        while self.projects:
            yield self.projects.pop(0)

    def _table(self, table: StepTable) -> Iterator[Step]:
        if table.run:
            commands = RunCommands(table.run, self.install.source_dir)
            yield self._step(table, commands, Inputs(table.run, {"run": table.run}))
        elif table.project and (locked := locked_project(self.tree, table)):
            # A later step that needs one of them must not look for its name on the index.
            members = [declared_metadata(self.tree, path) for path in locked.directories]
            self.own += tuple(filter(None, members))
            yield self._step(table, locked.dependencies, locked.inputs)
            yield from self._add_project(table, locked.project, locked.directories)
        else:
            yield from self._requirements(table, read_requirements(self.tree, table), in_step=True)

    def _requirements(
        self, table: StepTable, whole: InstallRequirements, in_step: bool
    ) -> Iterator[Step]:
        whole = whole._replace(own=self.own)
        projects = find_projects(self.tree, whole, in_step)
        metadata = {}
        for project in projects:
            yield from self._ask_if_needed(table, whole, project)
            if wheel := self._metadata_of(project):
                metadata[project.directory] = wheel
        known = [project for project in projects if project.directory in metadata]
        action = without_projects(whole, known, metadata)
        try:
            inputs = self._inputs(table, action, [one for one in projects if one not in known])
        except NotShared as why:
            yield from self._stop_sharing(table, str(why))
            inputs = None
        self.own = action.own
        if inputs is None and len(known) < len(projects):
            table = self._with_versions(table, [project.directory for project in projects])
        yield self._step(table, action, inputs)
        if known:
            directories = [project.directory for project in known]
            yield from self._add_project(table, only_projects(whole, known, in_step), directories)

    def _stop_sharing(self, table: StepTable, why: str) -> Iterator[Step]:
        return self._place_source(f"not sharing {table.name} or what follows it: {why}")

    def _add_project(
        self, table: StepTable, action: Action, directories: Sequence[str]
    ) -> Iterator[Step]:
        table = self._with_versions(table, directories)._replace(name="project")
        self.projects.append(self._step(table, action))
        if self.source_is_placed:
            yield from self._place_source()

    def _with_versions(self, table: StepTable, directories: Sequence[str]) -> StepTable:
        """The recipe's own variables come later, and so win."""
        variables = {}
        for directory in directories:
            variables.update(version_variables(self.tree, directory))
        given = {*dict(self.install.env), *self.plan.passed}
        defaults = tuple((name, value) for name, value in variables.items() if name not in given)
        return table._replace(env=defaults + table.env)

    def _metadata_of(self, project: ProjectLine) -> Wheel | None:
        declared = declared_metadata(self.tree, project.directory)
        return declared or self.plan.metadata.get(project.directory)

    def _ask_if_needed(
        self, table: StepTable, action: InstallRequirements, project: ProjectLine
    ) -> Iterator[Step]:
        if self._metadata_of(project) or project.directory in self.plan.metadata:
            return
        question = AskBackend(project.directory, options_of(action), action.args)
        table = self._with_versions(table, [project.directory])._replace(name="metadata")
        yield self._step(table, question)._replace(stage=Stage.QUESTION)

    def _inputs(
        self, table: StepTable, action: InstallRequirements, unknown: Sequence[ProjectLine]
    ) -> Inputs:
        if unknown:
            raise NotShared(
                unknown[0].entry.directive, "is a project whose dependencies pip could not tell"
            )
        variables = {**self.plan.passed, **dict(self.install.env + table.env)}
        needs = Needs(self.tree, action.directory, variables)
        needs.add(action.possible_entries())
        # A login is left out, so that a token which is replaced does not cost a layer.
        lines = []
        by_file: dict[str, list[object]] = {}
        for entry in action.entries():
            line = (_LOGIN.sub("", str(entry.directive)), entry.is_constraint)
            lines.append(line)
            by_file.setdefault(entry.file or "packages", []).append(line)
        own = [action.own_requirements(), action.wanted]
        return Inputs(
            identity=[lines, list(map(len, action.groups)), action.args, own],
            parts={**by_file, "args": action.args, "what the source's own packages require": own},
            files=files_under(self.tree, needs.paths),
            urls=tuple(needs.urls),
            own=action.own,
        )


@contextmanager
def _named(table: StepTable) -> Iterator[None]:
    try:
        yield
    except InstallError as error:
        raise InstallError(error.cause, f"{table.name}: {error}") from None
