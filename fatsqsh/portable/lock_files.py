"""Finds a project's uv.lock or pylock.toml, and reads which packages come from where."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from fatsqsh.portable.detect import is_project, matching
from fatsqsh.portable.errors import Cause, InstallError
from fatsqsh.portable.projects import Toml, read_toml, tool_settings
from fatsqsh.portable.requirements import is_inside

UV_LOCK = "uv.lock"
PYLOCK = "pylock.toml"


class Package(NamedTuple):
    name: str
    path: str = ""  # empty unless the package is local
    is_source_project: bool = False  # a workspace member or editable; installed with the commit
    is_virtual: bool = False  # only its dependencies are installed
    registry: str = ""  # the URL or the directory of its index


class Lock(NamedTuple):
    """A lock file and the projects that it covers. Every path starts at the top of the source."""

    path: str
    project: str
    root: str  # the root of the project's uv workspace, or else the project itself
    members: tuple[str, ...]  # workspace members, as pyproject.toml lists them now
    packages: tuple[Package, ...]

    @property
    def source_projects(self) -> list[Package]:
        return [package for package in self.packages if package.is_source_project]

    @property
    def indexes(self) -> list[str]:
        return sorted({package.registry for package in self.packages if "://" in package.registry})

    @property
    def wheel_directories(self) -> list[str]:
        """Local directories that served as an index."""
        local = {package.registry for package in self.packages} - {"", *self.indexes}
        return [os.path.join(self.root, path) for path in sorted(local)]


def find_lock(tree: Path, project: str) -> Lock | None:
    if not is_project(tree / project):
        return None
    root = _workspace_root(tree, project)
    members = _members(tree, root)
    for directory, name in ((root, UV_LOCK), (project, PYLOCK), (root, PYLOCK)):
        path = os.path.normpath(f"{directory}/{name}")
        if not (tree / path).is_file() or not is_inside(tree / path, tree):
            continue
        document = read_toml(tree / path)
        project_dirs = {project, *members}
        if name == UV_LOCK:
            packages = [
                _uv_package(entry, directory, project_dirs) for entry in document.get("package", ())
            ]
        else:
            packages = [
                _pylock_package(entry, directory, project_dirs)
                for entry in document.get("packages", ())
            ]
        return Lock(path, project, root, members, tuple(packages))
    _require_no_local_sources(tree, project, root)
    return None


def _require_no_local_sources(tree: Path, project: str, root: str) -> None:
    """Local sources need a lock. Without one, a stranger's package of that name could be taken."""
    for directory in (project, root):
        for name, given in tool_settings(tree / directory, "uv").get("sources", {}).items():
            sources = given if isinstance(given, list) else [given]
            if any("workspace" in source or "path" in source for source in sources):
                problem = f"{project!r} takes {name} from its own tree, but has no {UV_LOCK}"
                raise InstallError(Cause.RECIPE, f"{problem}; run `uv lock`")


def uv_settings(directory: Path) -> Toml:
    return {**tool_settings(directory, "uv"), **read_toml(directory / "uv.toml")}


def _workspace_root(tree: Path, project: str) -> str:
    for directory in [project, *map(str, Path(project).parents)]:
        if project in _members(tree, directory):
            return directory
    return project


def _members(tree: Path, root: str) -> tuple[str, ...]:
    """The workspace's members, including `root`. Empty if `root` is not a workspace root."""
    workspace = tool_settings(tree / root, "uv").get("workspace")
    if workspace is None:
        return ()

    def find(key: str) -> set[str]:
        found = set()
        for pattern in workspace.get(key, ()):
            found |= {os.path.relpath(path, tree) for path in matching(tree / root, pattern)}
        return found

    members = {root, *(find("members") - find("exclude"))}
    return tuple(sorted(member for member in members if is_project(tree / member)))


def _uv_package(entry: Toml, directory: str, project_dirs: set[str]) -> Package:
    source = entry["source"]
    name = canonicalize_name(entry["name"])
    for kind in ("editable", "virtual", "directory", "path"):
        if kind in source:
            path = os.path.normpath(os.path.join(directory, source[kind]))
            is_source_project = kind in ("editable", "virtual") or path in project_dirs
            return Package(name, path, is_source_project, is_virtual=kind == "virtual")
    return Package(name, registry=str(source.get("registry", "")))


def _pylock_package(entry: Toml, directory: str, project_dirs: set[str]) -> Package:
    name = canonicalize_name(entry["name"])
    files = [entry[kind] for kind in ("directory", "archive", "sdist") if kind in entry]
    files += entry.get("wheels", ())
    paths = [os.path.join(directory, file["path"]) for file in files if "path" in file]
    if not paths:
        return Package(name, registry=str(entry.get("index", "")))
    # Several local wheels of one package count by the directory that holds them all.
    path = os.path.normpath(os.path.commonpath(paths))
    is_source_project = "directory" in entry and (
        entry["directory"].get("editable", False) or path in project_dirs
    )
    return Package(name, path, is_source_project)
