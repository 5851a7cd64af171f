"""Chooses what to install if the recipe does not say, and warns of ignored dependency files."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterator

from fatsqsh.portable.detect import find_requirement_files, is_project
from fatsqsh.portable.lock_files import PYLOCK, UV_LOCK
from fatsqsh.portable.projects import build_files_text, is_package, tool_settings
from fatsqsh.portable.recipe import DETECT, Install

_IN_A_STEP = "and name that file in a [[step]]'s requirements"
_CONDA = "put its packages in the base, or install them in a [[step]]'s run"
_AS_PROJECT = "name its directory as a [[step]]'s project"
_ADVICE_FOR_FILES = {
    "poetry.lock": f"run `poetry export -o requirements.txt`, {_IN_A_STEP}",
    "pdm.lock": "run `pdm export -f pylock -o pylock.toml`",
    "Pipfile": f"run `pipenv requirements >requirements.txt`, {_IN_A_STEP}",
    "environment.yml": _CONDA,
    "environment.yaml": _CONDA,
    "conda-lock.yml": _CONDA,
    "pixi.lock": _CONDA,
    "uv.lock": _AS_PROJECT,
    "pylock.toml": _AS_PROJECT,
}
_ADVICE_FOR_SETTINGS = {
    "uv": ("sources index override-dependencies constraint-dependencies", "run `uv lock`"),
    "poetry": ("source", _ADVICE_FOR_FILES["poetry.lock"]),
    "pdm": ("source resolution", _ADVICE_FOR_FILES["pdm.lock"]),
}
_INSTALLING_COMMAND = re.compile(
    r"(pip|poetry|pdm|uv|conda|mamba|pixi)\S* (install|sync|env)|setup"
)


def with_defaults(tree: Path, install: Install, is_checkout: bool) -> Install:
    """The key is computed before these defaults, so they may depend only on the key's inputs."""
    if not is_project(tree):
        return install
    if is_checkout and install.names_nothing:
        install = install.with_top_project()
    if install.starts_with_top_project and _has_only_requirements(tree):
        return install._replace(requirements=(DETECT,), wheels=(DETECT,), steps=install.steps[1:])
    return install


def _has_only_requirements(tree: Path) -> bool:
    if is_package(tree) or (tree / UV_LOCK).exists() or (tree / PYLOCK).exists():
        return False
    return bool(find_requirement_files(tree, [DETECT]))


class Followed:
    """The files and projects that a plan installs from, as paths from the top of the source."""

    def __init__(self) -> None:
        self.requirement_files: set[str] = set()
        self.projects: set[str] = set()
        self.locked: set[str] = set()  # directories covered by a lock file that the plan uses
        self.has_wheels = False


def unfollowed(tree: Path, install: Install, followed: Followed) -> Iterator[str]:
    """A warning for each ignored dependency file, unless a recipe command may install from it."""
    commands = [*install.finish, *(command for step in install.steps for command in step.run)]
    if any(map(_INSTALLING_COMMAND.search, commands)):
        return
    with_requirements = {os.path.dirname(file) or "." for file in followed.requirement_files}
    # A requirements file next to a lock file is assumed to be an export of that lock.
    for directory in sorted({".", *followed.projects} - followed.locked - with_requirements):
        for name, advice in _ignored_files(tree / directory, directory in followed.projects):
            yield f"{os.path.normpath(f'{directory}/{name}')} is not followed; {advice}"
    if is_project(tree) and is_package(tree) and not (followed.projects or followed.has_wheels):
        advice = 'to install it, add a [[step]] with project = "."'
        yield f"the project at the top of the source is not installed; {advice}"


def _ignored_files(directory: Path, is_installed: bool) -> Iterator[tuple[str, str]]:
    for name, advice in _ADVICE_FOR_FILES.items():
        if (directory / name).is_file():
            yield name, advice
    if not is_installed:
        return
    name = "requirements.txt"
    if (directory / name).is_file() and name not in build_files_text(directory):
        yield name, "pass it as --requirements, or name it in a [[step]]'s requirements"
    for tool, (keys, advice) in _ADVICE_FOR_SETTINGS.items():
        for key in keys.split():
            if tool_settings(directory, tool).get(key):
                yield f"pyproject.toml's [tool.{tool}.{key}]", advice
