"""Installs what a uv.lock names, with `uv sync`."""

from __future__ import annotations

import platform
import re
import shlex
import subprocess
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Iterator, NamedTuple

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.installing.packages import Python
from fatsqsh.guest.locking.lock_file import Lock
from fatsqsh.guest.locking.locked_uv import LockedUv
from fatsqsh.guest.projects import version_variables
from fatsqsh.guest.recipe import StepTable
from fatsqsh.guest.requirements.targets import parse_target
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.trouble import troubles_in
from fatsqsh.guest.workspace import Program, Workspace, run_with_retries

# uv's exit status does not tell these from a package that fails to build.
_OUT_OF_DATE = re.compile(r"needs to be updated|No solution found when resolving dependencies")
_OUR_BUSINESS = ("--frozen", "--locked", "--inexact")
_VENV_VERSION = re.compile(r"^version(?:_info)?\s*=\s*(\d+\.\d+\.\d+).*", re.MULTILINE)


class Check(Enum):
    """Whether uv is asked if the lock is up to date."""

    NONE = "it is not"
    ATTEMPT = "it may need the projects' code, which is absent. So it may fail to say"
    STRICT = "it must say so"


class Sync(NamedTuple):
    lock: Lock
    table: StepTable
    check: Check
    installs_own: bool = False  # the source's own projects alone, rather than all but them

    def perform(self, workspace: Workspace) -> None:
        uv = LockedUv(workspace, self.lock)
        uv.env["UV_PROJECT_ENVIRONMENT"] = _stand_in_environment(workspace, uv.installer.python)
        arguments = ["sync", "--frozen", "--inexact"]
        arguments += [f"--extra={extra}" for extra in self.table.extras]
        arguments += [f"--group={group}" for group in self.table.groups]
        arguments += [f"--no-install-package={name}" for name in self._left_out(uv)]
        arguments += [word for word in self.table.args if word not in _OUR_BUSINESS]
        with _venv_version_hidden(uv.installer.python):
            if self.check is not Check.NONE:
                self._check(workspace, uv)
            uv.install(arguments)

    def _left_out(self, uv: LockedUv) -> list[str]:
        own = {package.name for package in self.lock.own}
        if not self.installs_own:
            return sorted(own)
        # Otherwise uv would undo what later steps installed, and build local packages again.
        others = {package.name for package in self.lock.packages} - own
        return sorted(others - _matched_at_build_time(uv))

    def _check(self, workspace: Workspace, uv: LockedUv) -> None:
        command = [uv.path, "lock", "--locked"]
        command += [word for word in self.table.args if word == "--no-build-isolation"]
        directory = uv.directory
        env = uv.check_env()
        if self.check is Check.ATTEMPT:  # on a copy, since a build backend may leave files
            copy_tree(workspace.tree, workspace.scratch / "attempt")
            directory = workspace.scratch / "attempt" / self.lock.project
            for package in self.lock.own:
                env.update(version_variables(workspace.tree, package.path))
        answer = subprocess.run(
            command, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
        if answer.returncode == 0:
            return
        output = answer.stderr.decode(errors="replace")
        if _OUT_OF_DATE.search(output) and not troubles_in(output):
            print(output, flush=True)
            message = f"{self.lock.path} is out of date; run `uv lock` and commit the result"
            raise InstallError(Cause.RECIPE, message)
        if self.check is Check.STRICT:  # like any installer now: retried, and its failure explained
            name = f"checking whether {self.lock.path} is out of date"
            run_with_retries(Program(name, command, env, directory))


def _matched_at_build_time(uv: LockedUv) -> set[str]:
    """Build requirements with `match-runtime`. uv refuses to leave these out."""
    names = set()
    for requirements in uv.settings.get("extra-build-dependencies", {}).values():
        for one in requirements:
            if isinstance(one, dict) and one.get("match-runtime"):
                names.add(parse_target(one["requirement"]).name)
    return names


def _stand_in_environment(workspace: Workspace, python: Python) -> str:
    """A directory that `uv sync` takes for the job's Python, be that a venv or not.

    uv installs wherever the environment's `bin/python` says. It is not given the real prefix,
    where that name may be another Python, and which it would delete if it disliked the venv.
    """
    directory = workspace.scratch / "environment"
    directory.mkdir(exist_ok=True)
    script = f'#!/bin/sh\nexec {shlex.quote(python.executable)} "$@"'
    workspace.write("environment/bin/python", script).chmod(0o755)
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
