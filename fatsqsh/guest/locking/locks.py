"""Projects that have a lock file: what of it goes in a layer, and what with the commit."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, NamedTuple

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.inputs import Inputs, files_under
from fatsqsh.guest.locking.lock_file import PYLOCK, Lock, find_lock
from fatsqsh.guest.locking.pylock import InstallPylock
from fatsqsh.guest.locking.uv_sync import Check, Sync
from fatsqsh.guest.projects import declared_metadata, read_toml
from fatsqsh.guest.recipe import StepTable
from fatsqsh.guest.requirements.reader import is_inside
from fatsqsh.guest.steps import Action


class LockedProject(NamedTuple):
    dependencies: Action  # installs all that is locked but the source's own projects
    inputs: Inputs  # of `dependencies`
    project: Action  # installs those projects, editable, once the source is in place
    directories: tuple[str, ...]  # theirs, from the top of the source


def locked_project(tree: Path, table: StepTable) -> LockedProject | None:
    """None if the step's project has no lock file."""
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
    directories = tuple(sorted({lock.project, *(package.path for package in lock.own)}))
    inputs = _inputs(tree, table, lock)
    if lock.path.endswith(PYLOCK):
        pylock = InstallPylock(lock, table)
        return LockedProject(pylock, inputs, pylock._replace(installs_own=True), directories)
    first, second = _checks(tree, table, lock)
    dependencies = Sync(lock, table, first)
    project = Sync(lock, table, second, installs_own=True)
    return LockedProject(dependencies, inputs, project, directories)


def _inputs(tree: Path, table: StepTable, lock: Lock) -> Inputs:
    paths = [lock.path, f"{lock.root}/uv.toml", f"{lock.project}/uv.toml"]
    paths += [f"{directory}/pyproject.toml" for directory in _projects(lock)]
    paths += [package.path for package in lock.packages if package.path and not package.is_own]
    paths += lock.wheel_directories
    inside = [os.path.normpath(path) for path in paths if is_inside(tree / path, tree)]
    parts = {
        "project": lock.project,
        "extras": table.extras,
        "groups": table.groups,
        "args": table.args,
    }
    return Inputs(identity=[lock.path, parts], parts=parts, files=files_under(tree, inside))


def _projects(lock: Lock) -> Iterable[str]:
    """A member that the lock does not know yet counts too, since it makes the lock out of date."""
    return {lock.root, lock.project, *lock.members, *(package.path for package in lock.own)}


def _checks(tree: Path, table: StepTable, lock: Lock) -> tuple[Check, Check]:
    """How uv.lock is checked before the dependencies, and before the projects.

    The first step has the projects' pyproject.toml files and not their code. That is enough
    unless a build backend has to be asked.
    """
    if "--frozen" in table.args:
        return Check.NONE, Check.NONE
    projects = [package.path for package in lock.own if not package.is_virtual]
    if not all(declared_metadata(tree, directory) for directory in projects):
        return Check.NONE, Check.STRICT
    for directory in projects:
        if "version" not in read_toml(tree / directory / "pyproject.toml")["project"]:
            return Check.ATTEMPT, Check.STRICT
    return Check.STRICT, Check.NONE
