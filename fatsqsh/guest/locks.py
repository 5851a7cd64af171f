"""Installs the packages of a uv.lock or a pylock.toml into the job's Python, with uv.

A lock gives the URL of each file. So the caller's mirrors serve only build requirements, and their
logins are also used for the lock's URLs on the same host.
"""

from __future__ import annotations

import os
import platform
import re
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence
from urllib.parse import urlsplit

import tomli_w
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.network_faults import NetworkFault, network_faults_in
from fatsqsh.guest.installers import (
    is_on,
    pip_settings,
    require_uv,
    split_index,
    uv_variables,
)
from fatsqsh.guest.packages import Python
from fatsqsh.guest.programs import (
    NetworkError,
    Program,
    run_with_retries,
)
from fatsqsh.guest.projects import (
    PYLOCK,
    Toml,
    can_be_editable,
    declared_metadata,
    group_requirements,
    read_toml,
    uv_settings,
    version_variables,
)
from fatsqsh.guest.requirements import parse_target
from fatsqsh.guest.steps import InstallPylock, Lock, LockCheck, Sync
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.wheels import dependencies, marker_holds
from fatsqsh.guest.workspace import Workspace

# An image may set these variables for uv, but they would contradict the lock or our arguments.
_IGNORED_VARIABLES = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_FROZEN", "UV_LOCKED", "UV_MANAGED_PYTHON")

# uv exits with the same status for a stale lock and a failed build, so we match its messages.
_OUT_OF_DATE = re.compile(r"needs to be updated|No solution found when resolving dependencies")
_RESERVED_SYNC_FLAGS = ("--frozen", "--locked", "--inexact")
_VENV_VERSION = re.compile(r"^version(?:_info)?\s*=\s*(\d+\.\d+\.\d+).*", re.MULTILINE)


class LockedUv:
    def __init__(self, workspace: Workspace, lock: Lock) -> None:
        self.lock = lock
        self.directory = workspace.source_dir / lock.project
        self.settings = uv_settings(workspace.source_dir / lock.root)
        versions = str(self.settings.get("required-version", ""))
        if versions[:1].isdigit():
            versions = f"=={versions}"
        self.installer = require_uv(workspace, versions)
        self.path = self.installer.path
        self.pip_settings = pip_settings(self.installer.python, workspace.env)
        self.env = {
            **uv_variables(self.pip_settings),
            **workspace.env,
            "UV_PYTHON": self.installer.python.executable,
            "UV_PYTHON_DOWNLOADS": "never",
        }
        for name in _IGNORED_VARIABLES:
            self.env.pop(name, None)
        self.mirror = _pop_words(self.env, "UV_DEFAULT_INDEX", "UV_INDEX_URL")[:1]
        self.extra_indexes = _pop_words(self.env, "UV_INDEX", "UV_EXTRA_INDEX_URL")

    def install(self, arguments: Sequence[str]) -> None:
        command = [self.path, *arguments]
        if is_on(self.pip_settings, "no-index") and "--no-index" not in arguments:
            command.append("--no-index")
        try:
            self.installer.run(Program("uv", command, self._install_env(), self.directory))
        except NetworkError as error:
            if error.fault is not NetworkFault.UNAVAILABLE:
                raise
            advice = "where only a mirror can be reached, make the lock against that mirror"
            message = f"uv could not get what {self.lock.path} names ({advice})"
            raise NetworkError(message, error.fault) from None

    def check_env(self) -> dict[str, str]:
        """The environment for `uv lock --locked`, which fails unless the lock's indexes are set.

        Those indexes come after the mirrors, so that build requirements are sought on a mirror
        first.
        """
        declared = [str(index.get("url")).rstrip("/") for index in self._project_indexes()]
        locked = [url for url in self.lock.indexes if url.rstrip("/") not in declared]
        indexes = self._unnamed([*self.extra_indexes, *self.mirror, *locked])
        return {**self.env, "UV_INDEX": " ".join(indexes)}

    def _install_env(self) -> dict[str, str]:
        """The mirror replaces uv's default index, but not one that the project chose."""
        env = dict(self.env)
        others = list(self.extra_indexes)
        if "index-url" in self.settings or any(
            one.get("default") for one in self._project_indexes()
        ):
            others += [one for one in self.mirror if urlsplit(split_index(one)[1]).username]
        elif self.mirror:
            env["UV_DEFAULT_INDEX"] = self._unnamed(self.mirror)[0]
        env["UV_INDEX"] = " ".join(self._unnamed(others))
        return env

    def _project_indexes(self) -> list[Mapping[str, object]]:
        return [index for index in self.settings.get("index", ()) if isinstance(index, dict)]

    def _unnamed(self, indexes: Sequence[str]) -> list[str]:
        """Drop an index's name if the project uses it, or uv would replace the project's index."""
        taken = [index.get("name") for index in self._project_indexes()]
        result = []
        for index in indexes:
            name, url = split_index(index)
            result.append(url if name in taken else index)
        return result


def _pop_words(env: dict[str, str], *names: str) -> list[str]:
    words = []
    for name in names:
        words += env.pop(name, "").split()
    return words


def sync_uv_lock(action: Sync, workspace: Workspace) -> None:
    uv = LockedUv(workspace, action.lock)
    uv.env["UV_PROJECT_ENVIRONMENT"] = write_stand_in_environment(
        workspace.scratch / "environment", uv.installer.python
    )
    arguments = ["sync", "--frozen", "--inexact"]
    arguments += [f"--extra={extra}" for extra in action.table.extras]
    arguments += [f"--group={group}" for group in action.table.groups]
    arguments += [f"--no-install-package={name}" for name in _packages_left_out(action, uv)]
    arguments += [word for word in action.table.args if word not in _RESERVED_SYNC_FLAGS]
    paths = [workspace.source_dir / package.path for package in action.lock.source_projects]
    args = action.table.args
    if action.installs_projects and not all(can_be_editable(path, args) for path in paths):
        arguments.append("--no-editable")
    with _venv_version_hidden(uv.installer.python):
        if action.check is not LockCheck.NONE:
            _check_uv_lock(action, workspace, uv)
        uv.install(arguments)


def _packages_left_out(action: Sync, uv: LockedUv) -> list[str]:
    project_names = {package.name for package in action.lock.source_projects}
    if not action.installs_projects:
        return sorted(project_names)
    # Otherwise uv would undo what later steps installed, and build local packages again.
    others = {package.name for package in action.lock.packages} - project_names
    return sorted(others - _matched_at_build_time(uv))


def _check_uv_lock(action: Sync, workspace: Workspace, uv: LockedUv) -> None:
    command = [uv.path, "lock", "--locked"]
    command += [word for word in action.table.args if word == "--no-build-isolation"]
    directory = uv.directory
    env = uv.check_env()
    if action.check is LockCheck.ATTEMPT:  # uv gets a copy, since a backend may leave files
        copy_tree(workspace.tree, workspace.scratch / "attempt")
        directory = workspace.scratch / "attempt" / action.lock.project
        for package in action.lock.source_projects:
            env.update(version_variables(workspace.tree, package.path))
    answer = subprocess.run(
        command, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )
    if answer.returncode == 0:
        return
    output = answer.stderr.decode(errors="replace")
    if _OUT_OF_DATE.search(output) and not network_faults_in(output):
        print(output, flush=True)
        message = f"{action.lock.path} is out of date; run `uv lock` and commit the result"
        raise InstallError(Cause.RECIPE, message)
    if action.check is LockCheck.STRICT:  # run again, with retries and an explanation of failure
        name = f"checking whether {action.lock.path} is out of date"
        run_with_retries(Program(name, command, env, directory))


def _matched_at_build_time(uv: LockedUv) -> set[str]:
    """Build requirements with `match-runtime`. uv refuses to leave these out."""
    names = set()
    for requirements in uv.settings.get("extra-build-dependencies", {}).values():
        for one in requirements:
            if isinstance(one, dict) and one.get("match-runtime"):
                names.add(parse_target(one["requirement"]).name)
    return names


def write_stand_in_environment(directory: Path, python: Python) -> str:
    """A directory that `uv sync` accepts as the job's Python, whether or not that is a venv.

    uv installs wherever the environment's `bin/python` says. The real prefix is unsafe to pass: its
    `bin/python` may be another Python, and uv deletes a venv that it finds unsuitable.
    """
    launcher = directory / "bin/python"
    launcher.parent.mkdir(parents=True, exist_ok=True)
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(python.executable)} "$@"\n', "utf-8")
    launcher.chmod(0o755)
    return str(directory)


@contextmanager
def _venv_version_hidden(python: Python) -> Iterator[None]:
    """uv refuses a venv whose Python has had a patch release since the venv was made."""
    file = Path(python.prefix, "pyvenv.cfg")
    text = ""
    if file.is_file():
        text = file.read_text("utf-8", "surrogateescape")
    if set(_VENV_VERSION.findall(text)) <= {platform.python_version()}:
        yield
        return
    file.write_text(_VENV_VERSION.sub("", text), "utf-8", "surrogateescape")
    try:
        yield
    finally:
        file.write_text(text, "utf-8", "surrogateescape")


def install_pylock(action: InstallPylock, workspace: Workspace) -> None:
    top = workspace.source_dir
    uv = LockedUv(workspace, action.lock)
    document = read_toml(top / action.lock.path)
    if not action.installs_projects:
        _check_pylock(action, top, document, uv.settings)
    entries = []
    for entry, package in zip(document.get("packages", ()), action.lock.packages):
        if package.is_source_project == action.installs_projects:
            entries.append(entry)
    directory = (top / action.lock.path).parent
    if action.installs_projects:
        entries = [_with_editable_flag(action, entry, directory) for entry in entries]
    # uv cannot be told to leave a package out, so it gets a copy of the lock without them.
    copy = _with_absolute_paths({**document, "packages": entries}, directory)
    file = workspace.write(PYLOCK, tomli_w.dumps(copy))
    arguments = ["pip", "install", "--requirement", str(file), *action.table.args]
    arguments += [f"--extra={extra}" for extra in action.table.extras]
    arguments += [f"--group={group}" for group in action.table.groups]
    if entries:
        uv.install(arguments)
    if action.installs_projects and _is_unlisted(action, top):
        editable = ["--editable"] if can_be_editable(uv.directory, action.table.args) else []
        uv.install(["pip", "install", "--no-deps", *editable, ".", *action.table.args])


def _with_editable_flag(action: InstallPylock, entry: Toml, directory: Path) -> Toml:
    is_editable = can_be_editable(directory / entry["directory"]["path"], action.table.args)
    return {**entry, "directory": {**entry["directory"], "editable": is_editable}}


def _is_unlisted(action: InstallPylock, top: Path) -> bool:
    """Whether the project is a package that the lock leaves out, as most tools' locks do."""
    if action.lock.project in [package.path for package in action.lock.source_projects]:
        return False
    project = top / action.lock.project
    pyproject = read_toml(project / "pyproject.toml")
    is_package = "build-system" in pyproject or (project / "setup.py").exists()
    return bool(pyproject.get("tool", {}).get("uv", {}).get("package", is_package))


def _check_pylock(action: InstallPylock, top: Path, document: Toml, settings: Toml) -> None:
    """A pylock.toml does not record its inputs, so only check that it meets each requirement."""
    replaced = [*settings.get("override-dependencies", ())]
    replaced += settings.get("exclude-dependencies", ())
    exempt = {parse_target(str(line)).name for line in replaced}
    exempt |= {package.name for package in action.lock.source_projects}
    for line in _project_requirements(action, top):
        if parse_target(line).name not in exempt and not _is_met(line, document):
            advice = "make it again, with the step's extras and groups"
            message = f"{action.lock.path} is out of date: it has nothing for {line!r}; {advice}"
            raise InstallError(Cause.RECIPE, message)


def _project_requirements(action: InstallPylock, top: Path) -> list[str]:
    lines = group_requirements(top / action.lock.project, action.table.groups)
    project = declared_metadata(top, action.lock.project)
    if project is None:
        return lines
    extras = list(map(canonicalize_name, action.table.extras))
    for extra in extras:
        if extra not in map(canonicalize_name, project.extras):
            raise InstallError(Cause.RECIPE, f"extras: the project has no {extra!r}")
    lines += dependencies([project], [(project.name, extra) for extra in ("", *extras)])
    return [line for line in lines if parse_target(line).name != project.name]


def _is_met(line: str, document: Toml) -> bool:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:  # the build backend will say what is wrong with it
        return True
    if not marker_holds(str(requirement.marker or "")):
        return True
    for entry in document.get("packages", ()):
        if canonicalize_name(entry["name"]) != canonicalize_name(requirement.name):
            continue
        if "version" not in entry or requirement.specifier.contains(entry["version"], True):
            return True
    return False


def _with_absolute_paths(value: Any, directory: Path, key: str = "") -> Any:
    """A lock's paths start at its `directory`, and the copy that uv reads lies elsewhere."""
    if isinstance(value, dict):
        return {name: _with_absolute_paths(value[name], directory, name) for name in value}
    if isinstance(value, list):
        return [_with_absolute_paths(item, directory) for item in value]
    if key == "path":
        return os.path.normpath(directory / str(value))
    return value
