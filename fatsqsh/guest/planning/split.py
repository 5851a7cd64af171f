"""Takes the source's projects out of a step's requirements.

A project changes with every commit, and its dependencies seldom do. So these stay in the step's
layer, and the project itself is installed with the commit.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, NamedTuple

from fatsqsh.guest.detect import is_project
from fatsqsh.guest.installing.dependencies import InstallRequirements
from fatsqsh.guest.requirements.grammar import VARIABLE, Directive, Flag
from fatsqsh.guest.requirements.reader import Entry, is_inside
from fatsqsh.guest.wheels import Wheel

_NOT_FOR_PROJECTS = (
    Flag.REQUIREMENT,
    Flag.EDITABLE,
    Flag.INCLUDE,
    Flag.REQUIRE_HASHES,
    Flag.UNKNOWN,
)


class ProjectLine(NamedTuple):
    entry: Entry
    directory: str  # from the top of the source
    extras: tuple[str, ...]


def find_projects(tree: Path, action: InstallRequirements, in_step: bool) -> list[ProjectLine]:
    """The lines that name a project.

    In a [[step]] those are the editable ones, and such as `.[test]`. Any other directory is an
    input. Under [install] every directory is a project, since it may read any part of the source.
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
    own = {wheel.path: wheel for wheel in action.own}
    wanted = list(action.wanted)
    for project in projects:
        wheel = own[project.directory] = metadata[project.directory]
        if "--no-deps" not in action.args:
            wanted += [(wheel.name, extra) for extra in ("", *project.extras)]
    groups = [tuple(entry for entry in group if entry not in lines) for group in action.groups]
    return action._replace(groups=tuple(groups), own=tuple(own.values()), wanted=tuple(wanted))


def only_projects(
    action: InstallRequirements, projects: list[ProjectLine], in_step: bool
) -> InstallRequirements:
    """Installs the projects alone, with the options that their build requirements may need."""
    entries = list(options_of(action))
    for project in projects:
        directive = project.entry.directive
        if in_step and directive.flag is not Flag.EDITABLE:
            path = project.entry.local_path or "."
            directive = Directive(Flag.EDITABLE, path, directive.options)
        entries.append(project.entry._replace(directive=directive))
    args = tuple(arg for arg in action.args if arg not in ("--no-deps", "--require-hashes"))
    return InstallRequirements(
        (tuple(entries),), args=(*args, "--no-deps"), directory=action.directory
    )


def options_of(action: InstallRequirements) -> tuple[Entry, ...]:
    return tuple(one for one in action.entries() if one.directive.flag not in _NOT_FOR_PROJECTS)
