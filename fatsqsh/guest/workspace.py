"""Where steps are performed: the unpacked tarball, scratch space, and the commands' variables."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import Mapping

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.recipe import Install
from fatsqsh.guest.variables import installer_environment

# How a shell reports a child that died of SIGHUP, SIGINT, SIGKILL or SIGTERM.
_KILLED_STATUSES = (129, 130, 137, 143)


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

    def run(
        self, command: list[str], directory: Path, what: str, env: Mapping[str, str] | None = None
    ) -> None:
        """Run a program. `what` names it in the error."""
        env = env or self.env
        status = subprocess.call(command, cwd=directory, env=env, stdin=subprocess.DEVNULL)
        if status < 0 or status in _KILLED_STATUSES:
            raise InstallError(Cause.SIGNAL, f"{what} was killed by signal {abs(status) % 128}")
        if status:
            raise InstallError(Cause.RECIPE, f"{what} failed with status {status}")

    def write(self, name: str, text: str) -> Path:
        """Put text in a scratch file."""
        path = self.scratch / name
        path.write_text(text + "\n", "utf-8")
        return path
