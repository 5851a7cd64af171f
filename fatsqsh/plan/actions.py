"""Splits a recipe step into two actions: install the dependencies, then install the projects.

A project changes with every commit, but its dependencies seldom do. So the dependencies go in the
step's shared layer, and the project is installed with the commit.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.install import StepTable
from fatsqsh.guest.projects import (
    PYLOCK,
    can_be_editable,
    declared_metadata,
    group_requirements,
    is_project,
    read_toml,
)
from fatsqsh.guest.requirements import VARIABLE, Directive, Flag, RequirementLine
from fatsqsh.guest.steps import (
    Action,
    Inputs,
    InstallPylock,
    InstallRequirements,
    Lock,
    LockCheck,
    Sync,
)
from fatsqsh.guest.wheels import Wheel
from fatsqsh.plan.detect import find_requirement_files
from fatsqsh.plan.inputs import files_under
from fatsqsh.plan.lock_files import find_lock
from fatsqsh.plan.requirement_files import RequirementsReader, is_inside

# Installer arguments that name a file. They become requirement lines, so the file counts as input.
_NAMES_A_FILE = re.compile(r"(-[rcfe]|--(?:requirement|constraint|find-links|editable)\b)=?(.*)")


def read_requirements(tree: Path, table: StepTable) -> InstallRequirements:
    reader = RequirementsReader(tree)
    files = find_requirement_files(tree, table.requirements)
    file_entries = [entry for file in files for entry in reader.read_file(file)]
    arg_lines, args = _split_arguments(table.args)
    recipe_entries = reader.read_lines([*arg_lines, *table.packages])
    recipe_entries += reader.read_lines(table.constraints, is_constraint=True)
    if table.project:
        recipe_entries.append(_project_entry(tree, table))
        recipe_entries += reader.read_lines(group_requirements(tree / table.project, table.groups))
    # Paths in the requirements files decide where the installer runs; else paths in the recipe do.
    start = files[0].parent if files else tree
    deciding = file_entries if any(entry.local_path for entry in file_entries) else recipe_entries
    directory = _installer_directory(tree, start, deciding)
    recipe_entries = [_rebase_recipe_path(entry, tree, directory) for entry in recipe_entries]
    return InstallRequirements(
        groups=(tuple(file_entries), tuple(recipe_entries)),
        args=tuple(args),
        directory=os.path.relpath(directory, tree),
    )


def _split_arguments(args: Sequence[str]) -> tuple[list[str], list[str]]:
    lines = []
    others = []
    words = iter(args)
    for word in words:
        match = _NAMES_A_FILE.fullmatch(word)
        if match is None:
            others.append(word)
        else:
            lines.append(f"{match[1]} {shlex.quote(match[2] or next(words, ''))}")
    return lines, others


def _project_entry(tree: Path, table: StepTable) -> RequirementLine:
    if not is_project(tree / table.project):
        message = f"project: {table.project!r} has no pyproject.toml or setup.py in the source"
        raise InstallError(Cause.RECIPE, message)
    extras = f"[{','.join(table.extras)}]" if table.extras else ""
    return RequirementLine(Directive(Flag.EDITABLE, f"./{table.project}{extras}"))


def _installer_directory(tree: Path, start: Path, entries: Sequence[RequirementLine]) -> Path:
    """`start`, or the nearest directory above it from which lines such as `-e .` make sense."""
    paths = [path for entry in entries if (path := entry.local_path)]
    above = [tree / parent for parent in start.relative_to(tree).parents]
    for directory in [start, *above]:
        if all(_is_installable(directory / path) for path in paths):
            return directory
    return start


def _rebase_recipe_path(entry: RequirementLine, tree: Path, directory: Path) -> RequirementLine:
    """Rewrite a recipe's path, which is relative to `tree`, for an installer in `directory`."""
    path = entry.local_path
    value = entry.directive.value
    if not path or os.path.isabs(path) or not value.startswith(path) or directory == tree:
        return entry
    if not _is_installable(tree / path):
        return entry
    value = os.path.join(os.path.relpath(tree, directory), value)
    return entry._replace(directive=entry.directive._replace(value=value))


def _is_installable(path: Path) -> bool:
    return os.path.isfile(path) or is_project(path)


class ProjectLine(NamedTuple):
    entry: RequirementLine
    directory: str  # from the top of the source
    extras: tuple[str, ...]


def find_projects(tree: Path, action: InstallRequirements, in_step: bool) -> list[ProjectLine]:
    """The requirement lines that name a project of the source.

    In a [[step]], a project is an editable line or one like `.[test]`; other directories are plain
    inputs. Under [install] every directory is a project, since its build may read any source file.
    """
    projects = []
    for entry in action.entries():
        target = entry.target
        path = entry.local_path
        if target is None or path is None or entry.is_constraint:
            continue
        if target.marker or VARIABLE.search(path) or os.path.isabs(path):
            continue
        full = tree / action.directory / path
        if not is_inside(full, tree) or not is_project(full):
            continue
        holds_the_line = is_inside(tree / entry.file, full) or os.path.normpath(path) == "."
        if not in_step or holds_the_line or entry.directive.flag is Flag.EDITABLE:
            projects.append(ProjectLine(entry, os.path.relpath(full, tree), target.extras))
    return projects


def without_projects(
    action: InstallRequirements, projects: list[ProjectLine], metadata: Mapping[str, Wheel]
) -> InstallRequirements:
    """The same requirements, with each project's dependencies in its place."""
    lines = {project.entry for project in projects}
    by_directory = {wheel.path: wheel for wheel in action.source_wheels}
    wanted = list(action.wanted)
    for project in projects:
        wheel = by_directory[project.directory] = metadata[project.directory]
        if "--no-deps" not in action.args:
            wanted += [(wheel.name, extra) for extra in ("", *project.extras)]
    groups = [tuple(entry for entry in group if entry not in lines) for group in action.groups]
    return action._replace(
        groups=tuple(groups), source_wheels=tuple(by_directory.values()), wanted=tuple(wanted)
    )


def only_projects(
    tree: Path, action: InstallRequirements, projects: list[ProjectLine], in_step: bool
) -> InstallRequirements:
    """Installs the projects alone, with the options that their build requirements may need."""
    entries = list(action.options_for_builds())
    for project in projects:
        directive = project.entry.directive
        path = project.entry.local_path or "."
        if not can_be_editable(tree / project.directory, action.args):
            directive = Directive(Flag.REQUIREMENT, os.path.join(".", path), directive.options)
        elif in_step and directive.flag is not Flag.EDITABLE:
            directive = Directive(Flag.EDITABLE, path, directive.options)
        entries.append(project.entry._replace(directive=directive))
    args = tuple(arg for arg in action.args if arg not in ("--no-deps", "--require-hashes"))
    return InstallRequirements(
        (tuple(entries),), args=(*args, "--no-deps"), directory=action.directory
    )


class LockedProject(NamedTuple):
    dependencies: Action  # installs every locked package except the source's projects
    inputs: Inputs  # of `dependencies`
    project: Action  # installs those projects, editable, once the source is in place
    directories: tuple[str, ...]  # of the projects, from the top of the source
    lock: Lock


def locked_project(tree: Path, table: StepTable) -> LockedProject | None:
    """The two actions that follow the lock file of the step's project. None if it has no lock."""
    try:
        lock = find_lock(tree, os.path.normpath(table.project))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        message = f"the lock file of {table.project!r}, or its pyproject.toml, is malformed"
        raise InstallError(Cause.RECIPE, f"{message}: {error!r}") from None
    if lock is None:
        return None
    if table.requirements or table.packages:
        advice = "put requirements and packages in a step of their own"
        raise InstallError(Cause.RECIPE, f"{lock.path} is followed exactly; {advice}")
    directories = tuple(sorted({lock.project, *(package.path for package in lock.source_projects)}))
    inputs = _inputs(tree, table, lock)
    if lock.path.endswith(PYLOCK):
        pylock = InstallPylock(lock, table)
        return LockedProject(
            pylock, inputs, pylock._replace(installs_projects=True), directories, lock
        )
    first, second = _lock_checks(tree, table, lock)
    dependencies = Sync(lock, table, first)
    project = Sync(lock, table, second, installs_projects=True)
    return LockedProject(dependencies, inputs, project, directories, lock)


def _inputs(tree: Path, table: StepTable, lock: Lock) -> Inputs:
    paths = [lock.path, f"{lock.root}/uv.toml", f"{lock.project}/uv.toml"]
    paths += [f"{directory}/pyproject.toml" for directory in _project_directories(lock)]
    paths += [
        package.path for package in lock.packages if package.path and not package.is_source_project
    ]
    paths += lock.wheel_directories
    inside = [os.path.normpath(path) for path in paths if is_inside(tree / path, tree)]
    parts = {
        "project": lock.project,
        "extras": table.extras,
        "groups": table.groups,
        "args": table.args,
    }
    return Inputs(identity=[lock.path, parts], parts=parts, files=files_under(tree, inside))


def _project_directories(lock: Lock) -> Iterable[str]:
    """The lock's projects, and workspace members that it lacks, which make it out of date."""
    return {
        lock.root,
        lock.project,
        *lock.members,
        *(package.path for package in lock.source_projects),
    }


def _lock_checks(tree: Path, table: StepTable, lock: Lock) -> tuple[LockCheck, LockCheck]:
    """How to check uv.lock: before installing the dependencies, and before the projects.

    The dependency step sees the projects' pyproject.toml files but not their code. That is enough
    for the check unless the metadata must come from a build backend.
    """
    if "--frozen" in table.args:
        return LockCheck.NONE, LockCheck.NONE
    projects = [package.path for package in lock.source_projects if not package.is_virtual]
    if not all(declared_metadata(tree, directory) for directory in projects):
        return LockCheck.NONE, LockCheck.STRICT
    for directory in projects:
        if "version" not in read_toml(tree / directory / "pyproject.toml")["project"]:
            return LockCheck.ATTEMPT, LockCheck.STRICT
    return LockCheck.STRICT, LockCheck.NONE
