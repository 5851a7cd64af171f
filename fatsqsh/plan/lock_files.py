"""Finds a project's uv.lock or pylock.toml, and reads which packages come from where."""

from __future__ import annotations

import os
from pathlib import Path

from packaging.utils import canonicalize_name

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.guest.projects import PYLOCK, Toml, is_project, read_toml, tool_settings
from fatsqsh.guest.steps import Lock, Package
from fatsqsh.plan.detect import matching
from fatsqsh.plan.requirement_files import is_inside

UV_LOCK = "uv.lock"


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
