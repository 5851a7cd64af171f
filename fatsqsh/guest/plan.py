"""Decides what in an unpacked tarball is to be installed."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.guest.common import DETECT
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.requirements import Requirements, wheel_requirements


class Plan(NamedTuple):
    """Paths are relative to the top of the tarball."""

    requirement_files: list[str]
    packages: list[str]  # the recipe's, then the wheels' dependencies
    wheels: list[str]
    directory: str  # where pip runs: it resolves local paths from there
    lines: list[str]
    unshareable: str


def make_plan(tree: Path, recipe: dict[str, Any]) -> Plan:
    files = resolve(tree, recipe, "requirements")
    wheels = resolve(tree, recipe, "wheels")
    if not (files or wheels or recipe["packages"] or recipe["setup"] or recipe["finish"]):
        raise InstallError(
            Cause.RECIPE,
            "the tarball has no requirements.txt, requirements-dev.txt or wheel; name its files in a recipe",
        )
    packages = recipe["packages"] + (wheel_requirements(wheels) if recipe["wheel-deps"] else [])
    requirements = Requirements(tree)
    for file in files:
        requirements.read(file)
    requirements.lines.append("[packages]")
    requirements.add(packages, tree)
    directory = pip_directory(tree, files[0].parent if files else tree, requirements.local_paths)
    return Plan(
        [str(file.relative_to(tree)) for file in files],
        packages,
        [str(wheel.relative_to(tree)) for wheel in wheels],
        str(directory.relative_to(tree)),
        requirements.lines,
        requirements.unshareable,
    )


def resolve(tree: Path, recipe: dict[str, Any], key: str) -> list[Path]:
    found = []
    for pattern in recipe[key]:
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
