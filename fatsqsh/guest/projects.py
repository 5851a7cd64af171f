"""Reads a project's metadata and build settings, so its dependencies can be installed first."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

import tomli
from packaging.utils import canonicalize_name

from fatsqsh.core.build_records import GitState
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import decode_text
from fatsqsh.guest.requirements import parse_target
from fatsqsh.guest.wheels import Wheel, without_marker

Toml = Mapping[str, Any]

ANY_PYTHON = "py3-none-any"
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
# Stands in for a version that only a build can compute. It satisfies any lower bound.
_UNKNOWN_VERSION = "9999"
_TAKES_VERSION_FROM_GIT = re.compile(r"setuptools[-_]scm|hatch-vcs|use_scm_version|\"scm\"")
_PRETENDED_VERSIONS = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION")


_VERSION_IN_TAG = re.compile(r"\d+(\.\d+)*([-.]?(a|b|rc|post|dev)\.?\d+)*")


_PROJECT_FILES = ("pyproject.toml", "setup.py")


PYLOCK = "pylock.toml"


def read_toml(path: Path) -> Toml:
    """The file's tables, or none if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return tomli.loads(decode_text(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise InstallError(Cause.RECIPE, f"{path.name} is not valid TOML: {error}") from None


def declared_metadata(tree: Path, directory: str) -> Wheel | None:
    """The metadata in pyproject.toml. None if only the project's build backend can compute it."""
    project = read_toml(tree / directory / "pyproject.toml").get("project")
    try:
        if not project or {"dependencies", "optional-dependencies"} & {*project.get("dynamic", ())}:
            return None
        requires = _strings(project.get("dependencies", []))
        extras = project.get("optional-dependencies", {})
        for extra, lines in extras.items():
            requires += [_for_extra(line, extra) for line in _strings(lines)]
        name = canonicalize_name(project["name"])
        version = str(project.get("version", _UNKNOWN_VERSION))
    except (KeyError, TypeError, AttributeError):  # the backend will say what is wrong with it
        return None
    return Wheel(directory, name, version, ANY_PYTHON, tuple(requires), tuple(extras))


def _strings(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError
    return [" ".join(item.split()) for item in value]


def _for_extra(line: str, extra: str) -> str:
    marker = parse_target(line).marker
    condition = f'extra == "{canonicalize_name(extra)}"'
    if marker:
        condition = f"({marker}) and {condition}"
    return f"{without_marker(line, marker)} ; {condition}"


def group_requirements(project: Path, groups: Sequence[str]) -> list[str]:
    """The lines of these [dependency-groups], and of those that they include."""
    table = read_toml(project / "pyproject.toml").get("dependency-groups", {})
    defined = {canonicalize_name(name): items for name, items in table.items()}
    pending = list(dict.fromkeys(map(canonicalize_name, groups)))
    lines = []
    for group in pending:  # the loop appends included groups
        if group not in defined:
            known = ", ".join(defined) or "none"
            raise InstallError(Cause.RECIPE, f"groups: the project has no {group!r}, but {known}")
        for item in defined[group]:
            if not isinstance(item, dict):
                lines.append(str(item))
            elif (included := canonicalize_name(str(item.get("include-group")))) not in pending:
                pending.append(included)
    return lines


def build_files_text(project: Path) -> str:
    files = [project / name for name in BUILD_FILES]
    return "".join(decode_text(file.read_bytes(), "replace") for file in files if file.is_file())


def tool_settings(project: Path, tool: str) -> Toml:
    tools = read_toml(project / "pyproject.toml").get("tool")
    settings = tools.get(tool) if isinstance(tools, dict) else None
    return settings if isinstance(settings, dict) else {}


def is_package(project: Path) -> bool:
    """False where a pyproject.toml holds only the settings of tools, such as [tool.ruff]."""
    if (project / "setup.py").is_file():
        return True
    if read_toml(project / "pyproject.toml").keys() & {"project", "build-system"}:
        return True
    return bool(tool_settings(project, "poetry")) or "[metadata]" in build_files_text(project)


def uv_settings(directory: Path) -> Toml:
    return {**tool_settings(directory, "uv"), **read_toml(directory / "uv.toml")}


def is_project(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in _PROJECT_FILES)


def can_be_editable(project: Path, args: Sequence[str]) -> bool:
    """False if an editable install would rebuild on import, when its build tools are gone."""
    if "--no-build-isolation" in args:
        return True
    system = read_toml(project / "pyproject.toml").get("build-system")
    if isinstance(system, dict) and system.get("build-backend") == "mesonpy":
        return False
    editable = tool_settings(project, "scikit-build").get("editable")
    return not (isinstance(editable, dict) and editable.get("rebuild"))


def version_variables(tree: Path, directory: str, git: GitState | None = None) -> dict[str, str]:
    """Variables that set the version of a project that reads it from git, in case git is absent."""
    project = tree / directory
    above = [tree / parent for parent in Path(directory).parents]
    has_own_repository = not git and any((one / ".git").exists() for one in [project, *above])
    text = build_files_text(project)
    if (project / "PKG-INFO").exists() or has_own_repository:
        return {}
    if not _TAKES_VERSION_FROM_GIT.search(text):
        return {}
    if git:
        version = scm_version(git, has_local_part="no-local-version" not in text)
        return dict.fromkeys(_PRETENDED_VERSIONS, version)
    if re.search(r"fallback[-_]version", text):
        return {}
    return dict.fromkeys(_PRETENDED_VERSIONS, "0+unknown")


def can_ask_git(tree: Path, env: Mapping[str, str]) -> bool:
    return (tree / ".git").exists() and shutil.which("git", path=env.get("PATH")) is not None


def scm_version(state: GitState, has_local_part: bool) -> str:
    """As setuptools-scm counts by default: 2.5.0 at that tag, and 2.5.1.dev3+g1a2b3c4d5 after."""
    tagged = _VERSION_IN_TAG.search(state.tag)
    if tagged and not state.distance and not state.is_dirty:
        return tagged[0]
    following = re.sub(r"\d+$", lambda last: str(int(last[0]) + 1), tagged[0] if tagged else "0.0")
    version = f"{following.partition('.dev')[0]}.dev{state.distance}"
    if not has_local_part:
        return version
    version += f"+g{state.commit[:9]}"
    if state.is_dirty:
        version += time.strftime(".d%Y%m%d", time.gmtime())
    return version
