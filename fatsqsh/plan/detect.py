"""Finds a source's requirements files and wheels, by the recipe's patterns or by detection."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.install import DETECT
from fatsqsh.guest.projects import is_project
from fatsqsh.plan.requirement_files import is_inside

DETECTED_REQUIREMENTS = ("requirements-dev.txt", "requirements.txt")
# Requirement files in directories of these names serve something other than the project itself.
_SIDE_DIRECTORIES = frozenset(
    """doc docs documentation example examples demo demos sample samples tutorial tutorials
    notebooks benchmark benchmarks contrib plugins packages third_party thirdparty 3rdparty vendor
    external node_modules site-packages venv""".split()  # noqa: SIM905
)


def find_requirement_files(tree: Path, patterns: Iterable[str]) -> list[Path]:
    return _find(tree, patterns, "requirements", _detect_requirements)


def find_wheels(tree: Path, patterns: Iterable[str]) -> list[Path]:
    return _find(tree, patterns, "wheels", _detect_wheels)


def _find(
    tree: Path, patterns: Iterable[str], key: str, detect: Callable[[Path], list[Path]]
) -> list[Path]:
    found = []
    for pattern in patterns:
        if pattern == DETECT:
            found += detect(tree)
            continue
        matches = [path for path in matching(tree, pattern) if _is_source_file(path, tree)]
        if not matches:
            top = ", ".join(sorted(os.listdir(tree))[:8])
            message = f"{key}: {pattern!r} matches no file in the source, whose top holds: {top}"
            raise InstallError(Cause.RECIPE, message)
        found += matches
    return list(dict.fromkeys(found))


def matching(tree: Path, pattern: str) -> list[Path]:
    """The path named exactly `pattern` if it exists, or else the matches of `pattern` as a glob."""
    if os.path.lexists(tree / pattern):
        return [tree / pattern]
    try:
        return sorted(tree.glob(pattern))
    except (ValueError, IndexError):  # not a valid glob
        return []


def _is_source_file(path: Path, tree: Path) -> bool:
    """Rejects links out of the source, since the key does not cover the files that they lead to."""
    return os.path.isfile(path) and is_inside(path, tree)


def _detect_wheels(tree: Path) -> list[Path]:
    return _nearest(tree, ["*.whl"], lambda directory: True)


def _detect_requirements(tree: Path) -> list[Path]:
    found = _nearest(
        tree, DETECTED_REQUIREMENTS, lambda directory: _belongs_to_main_project(directory, tree)
    )
    if len(found) > 1:
        paths = " and ".join(str(path.relative_to(tree)) for path in found)
        message = f"the source has {paths} at the same depth; choose with requirements in a recipe"
        raise InstallError(Cause.RECIPE, message)
    return found


def _belongs_to_main_project(directory: Path, tree: Path) -> bool:
    """False for the directories of docs, examples and subpackages."""
    if directory.parent == tree and os.listdir(tree) == [directory.name]:
        return True  # the tarball's only top directory, whatever its name
    if directory.name.startswith(".") or os.path.isfile(directory / "__init__.py"):
        return False
    if is_project(directory):
        outer = [tree / parent for parent in directory.relative_to(tree).parents]
        return not any(map(is_project, outer))
    return directory.name.lower() not in _SIDE_DIRECTORIES


def _nearest(tree: Path, patterns: Sequence[str], may_enter: Callable[[Path], bool]) -> list[Path]:
    """The matches at the shallowest depth that has any. At that depth, an earlier pattern wins."""
    level = [tree]
    while level:
        entries = [entry for directory in level for entry in os.scandir(directory)]
        for pattern in patterns:
            named = [Path(entry.path) for entry in entries if fnmatchcase(entry.name, pattern)]
            if found := [path for path in named if _is_source_file(path, tree)]:
                return sorted(found)
        below = [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
        level = list(filter(may_enter, below))
    return []
