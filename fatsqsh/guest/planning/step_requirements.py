"""Reads what a step of the recipe gives the installer: its files, its lines and its arguments."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Sequence

from fatsqsh.guest.detect import find_requirement_files, is_project
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.installing.dependencies import InstallRequirements
from fatsqsh.guest.projects import group_requirements
from fatsqsh.guest.recipe import StepTable
from fatsqsh.guest.requirements.grammar import Directive, Flag
from fatsqsh.guest.requirements.reader import Entry, Reader

# Arguments that name a file of the source. They are read as lines, so that it is found as an input.
_NAMES_A_FILE = re.compile(r"(-[rcfe]|--(?:requirement|constraint|find-links|editable)\b)=?(.*)")


def read_requirements(tree: Path, table: StepTable) -> InstallRequirements:
    reader = Reader(tree)
    files = find_requirement_files(tree, table.requirements)
    of_files = [entry for file in files for entry in reader.read_file(file)]
    arg_lines, args = _split_arguments(table.args)
    of_recipe = reader.read_lines([*arg_lines, *table.packages])
    of_recipe += reader.read_lines(table.constraints, is_constraint=True)
    if table.project:
        of_recipe.append(_project_entry(tree, table))
        of_recipe += reader.read_lines(group_requirements(tree / table.project, table.groups))
    # Only the files decide where the installer runs, if they name any path.
    start = files[0].parent if files else tree
    deciding = of_files if any(entry.local_path for entry in of_files) else of_recipe
    directory = _installer_directory(tree, start, deciding)
    of_recipe = [_from_the_top(entry, tree, directory) for entry in of_recipe]
    return InstallRequirements(
        groups=(tuple(of_files), tuple(of_recipe)),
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


def _project_entry(tree: Path, table: StepTable) -> Entry:
    if not is_project(tree / table.project):
        message = f"project: {table.project!r} has no pyproject.toml or setup.py in the source"
        raise InstallError(Cause.RECIPE, message)
    extras = f"[{','.join(table.extras)}]" if table.extras else ""
    return Entry(Directive(Flag.EDITABLE, f"./{table.project}{extras}"))


def _installer_directory(tree: Path, start: Path, entries: Sequence[Entry]) -> Path:
    """`start`, or the nearest directory above it from which lines such as `-e .` make sense."""
    paths = [path for entry in entries if (path := entry.local_path)]
    above = [tree / parent for parent in start.relative_to(tree).parents]
    for directory in [start, *above]:
        if all(_is_installable(directory / path) for path in paths):
            return directory
    return start


def _from_the_top(entry: Entry, tree: Path, directory: Path) -> Entry:
    """A path in the recipe starts at the top of the source, wherever the installer runs."""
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
