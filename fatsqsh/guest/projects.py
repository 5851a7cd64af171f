"""A project of the source: its name and its dependencies, so that these can be installed apart."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import tomli
from packaging.utils import canonicalize_name

from fatsqsh.guest.common import decode_text
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.requirements.reader import Entry
from fatsqsh.guest.requirements.targets import parse_target
from fatsqsh.guest.requirements.writer import render
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.wheels import Wheel, without_marker
from fatsqsh.guest.workspace import NetworkError, Workspace

Toml = Mapping[str, Any]

_ANY_PYTHON = "py3-none-any"
# Stands for a version that only a build would tell. It satisfies any lower bound.
_UNKNOWN_VERSION = "9999"
_TAKES_VERSION_FROM_GIT = re.compile(r"setuptools[-_]scm|hatch-vcs|use_scm_version|\"scm\"")
_PRETENDED_VERSIONS = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION")


def read_toml(path: Path) -> Toml:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return tomli.loads(decode_text(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise InstallError(Cause.RECIPE, f"{path.name} is not valid TOML: {error}") from None


def declared_metadata(tree: Path, directory: str) -> Wheel | None:
    """From pyproject.toml. None where only the project's build backend can tell."""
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
    return Wheel(directory, name, version, _ANY_PYTHON, tuple(requires), tuple(extras))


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
    for group in pending:  # it grows as it is read
        if group not in defined:
            known = ", ".join(defined) or "none"
            raise InstallError(Cause.RECIPE, f"groups: the project has no {group!r}, but {known}")
        for item in defined[group]:
            if not isinstance(item, dict):
                lines.append(str(item))
            elif (included := canonicalize_name(str(item.get("include-group")))) not in pending:
                pending.append(included)
    return lines


def version_variables(tree: Path, directory: str) -> dict[str, str]:
    """A version for a project that would ask git for one, where the source has no .git."""
    project = tree / directory
    above = [tree / parent for parent in Path(directory).parents]
    if (project / "PKG-INFO").exists() or any((one / ".git").exists() for one in [project, *above]):
        return {}
    files = [project / name for name in ("pyproject.toml", "setup.py", "setup.cfg")]
    text = "".join(decode_text(file.read_bytes(), "replace") for file in files if file.is_file())
    if not _TAKES_VERSION_FROM_GIT.search(text) or re.search(r"fallback[-_]version", text):
        return {}
    return dict.fromkeys(_PRETENDED_VERSIONS, "0+unknown")


class AskBackend(NamedTuple):
    """Has pip work out a project's metadata. It runs on a copy, and leaves nothing in the image."""

    directory: str
    options: tuple[Entry, ...]
    args: tuple[str, ...]

    def perform(self, workspace: Workspace) -> None:
        copy = workspace.scratch / "project"
        copy_tree(workspace.tree, copy)
        report = workspace.scratch / "report.json"
        options = workspace.write("options.txt", render(self.options, copy, workspace.env))
        arguments = ["--report", str(report), "--requirement", str(options)]
        if "--no-build-isolation" in self.args:
            arguments.append("--no-build-isolation")
        try:
            Installer(workspace, may_fetch_uv=False).dry_run(
                [*arguments, str(copy / self.directory)]
            )
        except NetworkError:
            raise
        except InstallError:  # pip before 22.2 cannot. The project is then installed in one piece
            return
        metadata = json.loads(report.read_text("utf-8"))["install"][0]["metadata"]
        workspace.project = Wheel(
            path=self.directory,
            name=canonicalize_name(metadata["name"]),
            version=metadata["version"],
            tag=_ANY_PYTHON,
            requires=tuple(metadata.get("requires_dist", ())),
            extras=tuple(metadata.get("provides_extra", ())),
        )
