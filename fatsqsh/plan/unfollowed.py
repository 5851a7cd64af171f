"""Finds the dependency files of a source that its plan does not install from.

Where fatsqsh chose what to install, such a file fails the build, since the job would get other
packages than the file names. Where the recipe chose, the file is only named in the log.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.install import Install
from fatsqsh.guest.projects import (
    PYLOCK,
    declared_metadata,
    is_package,
    is_project,
    read_toml,
    tool_settings,
    uv_settings,
)
from fatsqsh.guest.requirements import RequirementLine, TargetKind, parse_target
from fatsqsh.guest.wheels import Wheel
from fatsqsh.plan.defaults import has_lock, has_separate_requirements
from fatsqsh.plan.lock_files import UV_LOCK

_CONDA = "put its packages in the base, or install them in a [[step]]'s run"
_AS_PROJECT = "name its directory as a [[step]]'s project"
_PIPENV = "run `pipenv requirements >requirements.txt`"
_CONDA_FILES = ("environment.yml", "environment.yaml", "conda-lock.yml", "pixi.toml", "pixi.lock")
_ADVICE_FOR_LOCKS = {
    "poetry.lock": "run `poetry export -o requirements.txt`",
    "pdm.lock": "run `pdm export -f pylock -o pylock.toml`",
    "Pipfile.lock": _PIPENV,
    "Pipfile": _PIPENV,
    UV_LOCK: _AS_PROJECT,
    PYLOCK: _AS_PROJECT,
}
# The keys of each tool's table in pyproject.toml that choose packages, and that pip does not read.
_ADVICE_FOR_SETTINGS = {
    "uv": (
        "sources index index-url extra-index-url find-links exclude-newer "
        "override-dependencies constraint-dependencies exclude-dependencies",
        "run `uv lock`",
    ),
    "poetry": ("source", _ADVICE_FOR_LOCKS["poetry.lock"]),
    "pdm": ("source resolution", _ADVICE_FOR_LOCKS["pdm.lock"]),
    "pixi": ("dependencies pypi-dependencies", _CONDA),
}
DEPENDENCY_FILES = (*_CONDA_FILES, *_ADVICE_FOR_LOCKS, "uv.toml")
_INSTALLING_COMMAND = re.compile(
    r"(pip|poetry|pdm|uv|conda|mamba|pixi)\S* (install|sync|env)|setup"
)


def require_all_followed(
    tree: Path, install: Install, lines: Sequence[RequirementLine], wheels: Sequence[Wheel]
) -> None:
    """Raise InstallError if detection ignores a dependency file. `lines` are those it found."""
    has_project = any(step.project for step in install.steps)
    found = [*(line.file for line in lines[:1]), *(wheel.path for wheel in wheels)]
    for directory in _main_directories(tree, found):
        ignored = [(name, _CONDA) for name in _existing(directory, _CONDA_FILES)]
        if not (has_project and has_lock(directory)) and not _is_export(lines, directory):
            ignored += _ignored_locks(directory)
            if has_project or wheels:
                ignored += ignored_settings(directory)
        if ignored:
            name, advice = ignored[0]
            choice = 'a [[step]] with project = "."' if has_project else "requirements or wheels"
            raise InstallError(
                Cause.RECIPE,
                f"{os.path.relpath(directory / name, tree)} would not be followed; {advice}. "
                f"To do without it, name what to install in a recipe, such as {choice}",
            )


def _main_directories(tree: Path, files: Iterable[str]) -> list[Path]:
    """The top of the source, a tarball's only directory, and those on the way to `files`."""
    directories = {tree, *(tree / parent for file in files for parent in Path(file).parents)}
    entries = os.listdir(tree)
    if len(entries) == 1:
        directories.add(tree / entries[0])
    return sorted(directories)


def _is_export(lines: Sequence[RequirementLine], directory: Path) -> bool:
    """Whether `lines` pin the project's dependencies, and all as one of its locks does."""
    named = [line for line in lines if line.target and line.target.kind is TargetKind.NAME]
    pins = {_pin(line.directive.value) for line in named}
    names = {line.target.name for line in lines if line.target}
    if not pins or not names >= _direct_dependencies(directory):
        return False
    return any(pins <= _pins_in(directory / name) for name in _ADVICE_FOR_LOCKS)


def _pin(requirement: str) -> tuple[str, str]:
    version = re.match(r"[^;]*?==\s*([^\s;,]+)", requirement)
    return parse_target(requirement).name, version[1] if version else ""


def _pins_in(lock: Path) -> set[tuple[str, str]]:
    """The names and versions in a lock file. Empty if it is absent or malformed."""
    try:
        if lock.name == "Pipfile.lock":
            groups = json.loads(lock.read_bytes())
            entries = [*groups["default"].items(), *groups.get("develop", {}).items()]
        else:
            document = read_toml(lock)
            entries = [
                (one["name"], one) for one in document.get("package") or document["packages"]
            ]
        return {
            (canonicalize_name(name), one.get("version", "?").lstrip("=")) for name, one in entries
        }
    except (InstallError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def _direct_dependencies(project: Path) -> set[str]:
    """The names of the packages that pyproject.toml asks for on every platform."""
    metadata = declared_metadata(project, ".")
    targets = map(parse_target, metadata.requires if metadata else ())
    names = {target.name for target in targets if not target.marker}
    for name, wanted in tool_settings(project, "poetry").get("dependencies", {}).items():
        if isinstance(wanted, str) and name != "python":
            names.add(canonicalize_name(name))
    return names


class Followed:
    """The files and projects that a plan installs from, as paths from the top of the source."""

    def __init__(self) -> None:
        self.requirement_files: set[str] = set()
        self.projects: set[str] = set()
        self.locked: set[str] = set()  # directories covered by a lock file that the plan uses
        self.has_wheels = False


def unfollowed(tree: Path, install: Install, followed: Followed) -> Iterator[str]:
    """A note for each ignored dependency file, unless a recipe command may install from it."""
    commands = [*install.finish, *(command for step in install.steps for command in step.run)]
    if any(map(_INSTALLING_COMMAND.search, commands)):
        return
    with_requirements = {os.path.dirname(file) or "." for file in followed.requirement_files}
    for directory in sorted({".", *followed.projects} - followed.locked - with_requirements):
        for name, advice in _ignored_files(tree / directory, directory in followed.projects):
            yield f"{os.path.normpath(f'{directory}/{name}')} is not followed; {advice}"
    if is_project(tree) and is_package(tree) and not (followed.projects or followed.has_wheels):
        advice = 'to install it, add a [[step]] with project = "."'
        yield f"the project at the top of the source is not installed; {advice}"


def _ignored_files(directory: Path, is_installed: bool) -> Iterator[tuple[str, str]]:
    for name, advice in _ignored_locks(directory):
        if "requirements.txt" in advice:
            advice += ", and name that file in a [[step]]'s requirements"
        yield name, advice
    for name in _existing(directory, _CONDA_FILES):
        yield name, _CONDA
    if is_installed:
        if has_separate_requirements(directory):
            yield "requirements.txt", "name it in a [[step]]'s requirements"
        yield from ignored_settings(directory)


def _ignored_locks(directory: Path) -> list[tuple[str, str]]:
    return [(name, _ADVICE_FOR_LOCKS[name]) for name in _existing(directory, _ADVICE_FOR_LOCKS)]


def ignored_settings(directory: Path) -> Iterator[tuple[str, str]]:
    for tool, (keys, advice) in _ADVICE_FOR_SETTINGS.items():
        for key in keys.split():
            if tool_settings(directory, tool).get(key):
                yield f"pyproject.toml's [tool.{tool}.{key}]", advice
            elif tool == "uv" and uv_settings(directory).get(key):
                yield f"uv.toml's {key}", advice


def _existing(directory: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (directory / name).is_file()]
