"""Installs what a pylock.toml names, with `uv pip install`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.locking.lock_file import PYLOCK, Lock
from fatsqsh.guest.locking.locked_uv import LockedUv
from fatsqsh.guest.projects import Toml, declared_metadata, group_requirements, read_toml
from fatsqsh.guest.recipe import StepTable
from fatsqsh.guest.requirements.targets import parse_target
from fatsqsh.guest.wheels import dependencies, holds
from fatsqsh.guest.workspace import Workspace


class InstallPylock(NamedTuple):
    lock: Lock
    table: StepTable
    installs_own: bool = False  # the source's own projects alone, rather than all but them

    def perform(self, workspace: Workspace) -> None:
        top = workspace.source_dir
        uv = LockedUv(workspace, self.lock)
        document = read_toml(top / self.lock.path)
        if not self.installs_own:
            self._check(top, document, uv.settings)
        entries = []
        for entry, package in zip(document.get("packages", ()), self.lock.packages):
            if package.is_own == self.installs_own:
                entries.append(entry)
        if self.installs_own:
            entries = list(map(_editable, entries))
        # uv cannot be told to leave a package out, so it gets a copy of the lock without them.
        directory = (top / self.lock.path).parent
        part = {**document, "packages": entries}
        lines = [f"{json.dumps(key)} = {_toml(part[key], directory)}" for key in part]
        file = workspace.write(PYLOCK, "\n".join(lines))
        arguments = ["pip", "install", "--requirement", str(file), *self.table.args]
        arguments += [f"--extra={extra}" for extra in self.table.extras]
        arguments += [f"--group={group}" for group in self.table.groups]
        if entries:
            uv.install(arguments)
        if self.installs_own and self._is_unlisted(top):
            uv.install(["pip", "install", "--no-deps", "--editable", ".", *self.table.args])

    def _is_unlisted(self, top: Path) -> bool:
        """Whether the project is a package that the lock leaves out, as most tools' locks do."""
        if self.lock.project in [package.path for package in self.lock.own]:
            return False
        project = top / self.lock.project
        pyproject = read_toml(project / "pyproject.toml")
        is_package = "build-system" in pyproject or (project / "setup.py").exists()
        return bool(pyproject.get("tool", {}).get("uv", {}).get("package", is_package))

    def _check(self, top: Path, document: Toml, settings: Toml) -> None:
        """The lock does not record what it was made from. It can only be seen to fall short."""
        replaced = [*settings.get("override-dependencies", ())]
        replaced += settings.get("exclude-dependencies", ())
        exempt = {parse_target(str(line)).name for line in replaced}
        exempt |= {package.name for package in self.lock.own}
        for line in self._requirements(top):
            if parse_target(line).name not in exempt and not _is_met(line, document):
                advice = "make it again, with the step's extras and groups"
                message = f"{self.lock.path} is out of date: it has nothing for {line!r}; {advice}"
                raise InstallError(Cause.RECIPE, message)

    def _requirements(self, top: Path) -> list[str]:
        lines = group_requirements(top / self.lock.project, self.table.groups)
        project = declared_metadata(top, self.lock.project)
        if project is None:
            return lines
        extras = list(map(canonicalize_name, self.table.extras))
        for extra in extras:
            if extra not in map(canonicalize_name, project.extras):
                raise InstallError(Cause.RECIPE, f"extras: the project has no {extra!r}")
        lines += dependencies([project], [(project.name, extra) for extra in ("", *extras)])
        return [line for line in lines if parse_target(line).name != project.name]


def _editable(entry: Toml) -> Toml:
    return {**entry, "directory": {**entry["directory"], "editable": True}}


def _is_met(line: str, document: Toml) -> bool:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:  # the build backend will say what is wrong with it
        return True
    if not holds(str(requirement.marker or "")):
        return True
    for entry in document.get("packages", ()):
        if canonicalize_name(entry["name"]) != canonicalize_name(requirement.name):
            continue
        if "version" not in entry or requirement.specifier.contains(entry["version"], True):
            return True
    return False


def _toml(value: object, directory: Path, key: str = "") -> str:
    """A value as TOML on one line. Paths become absolute, since the copy lies elsewhere."""
    if isinstance(value, dict):
        pairs = [f"{json.dumps(name)} = {_toml(value[name], directory, name)}" for name in value]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_toml(item, directory) for item in value) + "]"
    if key == "path":
        value = os.path.normpath(directory / str(value))
    if isinstance(value, (str, bool)):
        return json.dumps(value, ensure_ascii=False)
    return str(value)  # a number or a time
