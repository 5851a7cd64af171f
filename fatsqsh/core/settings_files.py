"""Finds and reads the files of settings: the project's, the user's and the site's."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.core import context
from fatsqsh.core.constants import decode_text
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import read_small_file
from fatsqsh.core.recipe import PROJECT_FILE, RECIPE_TABLES, parse_toml, tool_table

_PYPROJECT = "pyproject.toml"


class SettingsFile(NamedTuple):
    path: Path
    table: Mapping[str, Any]  # of a pyproject.toml, only [tool.fatsqsh]
    is_of_project: bool = False
    is_of_site: bool = False

    @property
    def has_recipe(self) -> bool:
        return any(name in self.table for name in RECIPE_TABLES)

    @property
    def has_dockerfile(self) -> bool:
        return self.is_of_project and "dockerfile" in self.table


class Project(NamedTuple):
    """A directory with a fatsqsh.toml, or with [tool.fatsqsh] in its pyproject.toml."""

    directory: Path
    files: list[SettingsFile]  # it may have both, and the first beats the second

    def recipe_for_checkout(self) -> str | None:
        return next((str(file.path) for file in self.files if file.has_recipe), None)

    def context_for_dockerfile(self) -> str | None:
        """A file that names a Dockerfile may name its context too, as `source`."""
        file = next((file for file in self.files if file.has_dockerfile), None)
        if file is None or "source" not in file.table:
            return None
        context = Path(os.path.realpath(self.directory / str(file.table["source"])))
        if not context.is_relative_to(self.directory):
            raise UsageError(f"{file.path}: source must be a directory within the project")
        return str(context)

    def recipe_for_tarball(self) -> str | None:
        """A pyproject.toml describes its own checkout alone."""
        recipe = self.recipe_for_checkout()
        return recipe if recipe and recipe.endswith(PROJECT_FILE) else None


def user_and_site_files() -> list[SettingsFile]:
    """Those that exist. An earlier one beats a later one."""
    environ = context.environ()
    home = environ.get("HOME") or os.path.expanduser("~")
    users = Path(environ.get("XDG_CONFIG_HOME") or f"{home}/.config", "fatsqsh/config.toml")
    paths = filter(os.path.isfile, [users, *_site_paths()])
    return [SettingsFile(path, _read_table(path), is_of_site=path != users) for path in paths]


def _site_paths() -> list[Path]:
    return [Path("/etc", PROJECT_FILE), Path(sys.prefix, "etc", PROJECT_FILE)]


def nearest_project(start: str) -> Project | None:
    """The project in the directory `start`, or else the nearest one above it."""
    try:
        here = Path(os.path.realpath(start, strict=True))
    except OSError:
        return None
    for directory in (here, *here.parents):
        found = [_project_file(directory / name) for name in (PROJECT_FILE, _PYPROJECT)]
        if files := list(filter(None, found)):
            return Project(directory, files)
    return None


def _project_file(path: Path) -> SettingsFile | None:
    if not os.path.isfile(path) or path in _site_paths() or _may_be_planted(path):
        return None
    if path.name == PROJECT_FILE:
        return SettingsFile(path, _read_table(path), is_of_project=True)
    try:
        text = decode_text(read_small_file(path), "replace")
    except (OSError, UsageError):
        return None
    if "fatsqsh" not in text:  # so that a mistake in any other project's file stops no call
        return None
    try:
        table = tool_table(parse_toml(text))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return None if table is None else SettingsFile(path, table, is_of_project=True)


def _may_be_planted(path: Path) -> bool:
    """Any user could leave a file in /tmp, or at the top of scratch, that picks others' images."""
    directory = path.parent.stat()
    is_open_to_all = bool(directory.st_mode & stat.S_IWOTH)
    return is_open_to_all and path.lstat().st_uid not in (os.geteuid(), directory.st_uid)


def _read_table(path: Path) -> dict[str, Any]:
    try:
        text = decode_text(read_small_file(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not text; save it as UTF-8") from None
    try:
        return parse_toml(text)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
