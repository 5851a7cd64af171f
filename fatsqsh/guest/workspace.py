"""Where steps are performed: the unpacked tarball, scratch space, and the commands' variables."""

from __future__ import annotations

import subprocess
import time
from pathlib import Path
from typing import Mapping, NamedTuple

from fatsqsh.guest.errors import Cause, InstallError, Scene
from fatsqsh.guest.output import pass_on_output
from fatsqsh.guest.recipe import Install
from fatsqsh.guest.resolved import Resolved
from fatsqsh.guest.trouble import Trouble, troubles_in
from fatsqsh.guest.variables import installer_environment
from fatsqsh.guest.wheels import Wheel

# How a shell reports a child that died of SIGHUP, SIGINT, SIGKILL or SIGTERM.
_KILLED_STATUSES = (129, 130, 137, 143)
_RETRY_PAUSES = (2, 8)


class Program(NamedTuple):
    name: str  # for messages
    command: list[str]
    env: Mapping[str, str]
    directory: Path = Path("/")


class NetworkError(InstallError):
    """Says nothing about the recipe, so it is never held against another caller."""

    def __init__(self, message: str, trouble: Trouble) -> None:
        super().__init__(Cause.DOWNLOAD, f"{message}: {trouble.value}")
        self.trouble = trouble


class Workspace:
    def __init__(
        self, install: Install, tree: Path, scratch: Path, passed: Mapping[str, str], workers: int
    ) -> None:
        self.install = install
        self.tree = tree
        self.scratch = scratch
        self.workers = workers
        self.source_dir = Path(install.source_dir)
        self.env = installer_environment(passed, scratch)
        # The versions that installed packages ask of the source's own wheels, such as app>=2.
        # A layer serves a later commit only if that commit's wheels meet them.
        self.demands: list[str] = []
        self.project: Wheel | None = None  # the answer to a question about a project's metadata
        self.resolved: list[Resolved] | None = None  # what a step's requirements came to
        self.why_inexact = ""  # why an earlier layer could not be amended

    def write(self, name: str, text: str) -> Path:
        """Put text in a scratch file."""
        path = self.scratch / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text + "\n", "utf-8")
        return path


def run(program: Program) -> None:
    try:
        _run(program)
    except InstallError as error:
        error.scene = Scene(program.command, program.env, str(program.directory))
        raise


def _run(program: Program) -> None:
    with subprocess.Popen(
        program.command,
        cwd=program.directory,
        env=program.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        tail = pass_on_output(process, program.name)
    status = process.returncode
    if status < 0 or status in _KILLED_STATUSES:
        raise InstallError(Cause.SIGNAL, f"{program.name} was killed by signal {abs(status) % 128}")
    if status == 0:
        return
    message = f"{program.name} failed with status {status}"
    troubles = troubles_in(tail)
    for trouble in Trouble:
        if trouble in troubles:
            raise NetworkError(message, trouble)
    raise InstallError(Cause.RECIPE, message)


def run_with_retries(program: Program) -> None:
    """For installers, which are safe to run twice. A recipe's own commands may not be."""
    for pause in _RETRY_PAUSES:
        try:
            return run(program)
        except NetworkError as error:
            if error.trouble is not Trouble.UNAVAILABLE:
                raise
            print(f"fatsqsh: {error}; trying again in {pause}s", flush=True)
            time.sleep(pause)
    return run(program)
