"""Decides what in an unpacked tarball is to be installed."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.recipe import DETECT, Install
from fatsqsh.guest.requirements import Requirements, wheel_requirements
from fatsqsh.guest.steps import (
    InstallRequirements,
    InstallWheels,
    PlaceSource,
    RunCommands,
    Stage,
    Step,
)


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    wheels: tuple[str, ...]
    lines: list[str]
    unshareable: str

    def steps_of(self, *stages: Stage) -> tuple[Step, ...]:
        return tuple(step for step in self.steps if step.stage in stages)


def make_plan(tree: Path, install: Install) -> Plan:
    files = resolve(tree, install.requirements, "requirements")
    wheels = resolve(tree, install.wheels, "wheels")
    if not (files or wheels or install.packages or install.setup or install.finish):
        raise InstallError(
            Cause.RECIPE,
            "the tarball has no requirements.txt, requirements-dev.txt or wheel; "
            "name its files in a recipe",
        )
    packages = install.packages
    if install.wheel_deps:
        packages += tuple(wheel_requirements(wheels))
    requirements = Requirements(tree)
    for file in files:
        requirements.read(file)
    requirements.lines.append("[packages]")
    requirements.add(packages, tree)
    directory = pip_directory(tree, files[0].parent if files else tree, requirements.local_paths)
    wheel_paths = tuple(str(wheel.relative_to(tree)) for wheel in wheels)
    dependencies = InstallRequirements(
        files=tuple(str(file.relative_to(tree)) for file in files),
        packages=packages,
        directory=str(directory.relative_to(tree)),
        has_hashes=any("--hash" in line for line in requirements.lines),
        in_source_dir=bool(requirements.unshareable),
    )
    early = Stage.COMMIT if requirements.unshareable else Stage.LAYER
    has_dependencies = bool(files or packages)
    # The order of an install. Each row is whether the step has anything to do, and the step.
    table = [
        (install.setup, Step("setup", early, RunCommands(install.setup, "/"), sees_tarball=False)),
        (has_dependencies and early is Stage.LAYER, Step("requirements", early, dependencies)),
        (True, Step("source", Stage.COMMIT, PlaceSource(wheel_paths))),
        (has_dependencies and early is Stage.COMMIT, Step("requirements", early, dependencies)),
        (wheels, Step("wheels", Stage.COMMIT, InstallWheels(wheel_paths))),
        (
            install.finish,
            Step("finish", Stage.COMMIT, RunCommands(install.finish, install.source_dir)),
        ),
        (install.check, Step("check", Stage.CHECK, RunCommands(install.check, install.source_dir))),
    ]
    steps = tuple(step for has_work, step in table if has_work)
    return Plan(steps, wheel_paths, requirements.lines, requirements.unshareable)


def resolve(tree: Path, patterns: tuple[str, ...], key: str) -> list[Path]:
    found = []
    for pattern in patterns:
        if pattern == DETECT:
            found += nearest(tree, "*.whl") if key == "wheels" else detect_requirements(tree)
            continue
        try:
            matches = [tree / pattern] if (tree / pattern).is_file() else sorted(tree.glob(pattern))
        except (ValueError, IndexError):  # not a pattern at all
            matches = []
        matches = [match for match in matches if match.is_file()]
        if not matches:
            top = ", ".join(sorted(os.listdir(tree))[:8])
            raise InstallError(
                Cause.RECIPE,
                f"{key}: {pattern!r} matches no file in the tarball, whose top holds: {top}",
            )
        found += matches
    return list(dict.fromkeys(found))


def detect_requirements(tree: Path) -> list[Path]:
    found = nearest(tree, "requirements-dev.txt", "requirements.txt")
    if len(found) > 1:
        names = " and ".join(str(path.relative_to(tree)) for path in found)
        raise InstallError(
            Cause.RECIPE,
            f"the tarball has {names} at the same depth; choose with requirements in a recipe",
        )
    return found


def nearest(tree: Path, *patterns: str) -> list[Path]:
    """The matching files of the first level that has any. Within a level, an earlier pattern wins."""
    level = [str(tree)]
    while level:
        entries = [entry for directory in level for entry in os.scandir(directory)]
        for pattern in patterns:
            found = sorted(
                Path(entry.path)
                for entry in entries
                if fnmatchcase(entry.name, pattern) and entry.is_file()
            )
            if found:
                return found
        level = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def pip_directory(tree: Path, start: Path, local_paths: list[str]) -> Path:
    """`start`, or the nearest directory above it from which lines such as `-e .` make sense."""

    def installable(path: Path) -> bool:
        return any(
            os.path.isfile(file) for file in (path, path / "pyproject.toml", path / "setup.py")
        )

    for directory in [start, *start.parents][: len(start.relative_to(tree).parts) + 1]:
        if all(installable(directory / path) for path in local_paths):
            return directory
    return start
