"""Chooses what to install if the recipe does not say."""

from __future__ import annotations

import re
from pathlib import Path

from fatsqsh.core.install import DETECT, Install
from fatsqsh.guest.projects import PYLOCK, build_files_text, is_package, is_project
from fatsqsh.plan.detect import find_requirement_files
from fatsqsh.plan.lock_files import UV_LOCK

_REQUIREMENTS = "requirements.txt"
_NAMES_THAT_FILE = re.compile(r"(?<![\w-])(?<!\w/)requirements\.txt")


def with_defaults(tree: Path, install: Install, is_checkout: bool) -> Install:
    """The recipe with its defaults. They may depend only on what counts in the key."""
    if not is_project(tree):
        return install
    if is_checkout and install.names_nothing:
        install = install.with_top_project()
    if not install.starts_with_top_project or has_lock(tree):
        return install
    if not is_package(tree) and find_requirement_files(tree, [DETECT]):
        return _without_top_project(install)
    if is_detected(install) and has_separate_requirements(tree):
        return install._replace(requirements=(_REQUIREMENTS,))
    return install


def is_detected(install: Install) -> bool:
    """Whether fatsqsh, and not the recipe, chooses what to install of the source."""
    if install.starts_with_top_project:
        install = _without_top_project(install)
    return install.names_nothing


def _without_top_project(install: Install) -> Install:
    return install._replace(requirements=(DETECT,), wheels=(DETECT,), steps=install.steps[1:])


def has_lock(project: Path) -> bool:
    return (project / UV_LOCK).exists() or (project / PYLOCK).exists()


def has_separate_requirements(project: Path) -> bool:
    """Whether the project has a requirements.txt that its own build does not read."""
    is_read = _NAMES_THAT_FILE.search(build_files_text(project))
    return (project / _REQUIREMENTS).is_file() and not is_read
