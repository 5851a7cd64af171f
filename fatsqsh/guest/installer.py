"""Installs packages into the job's Python, with pip or uv."""

from __future__ import annotations

import pkgutil
import sys
from pathlib import Path
from typing import Sequence

from fatsqsh.guest import uv
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.packages import Record, ask_python, compile_bytecode, forget_queries
from fatsqsh.guest.placeholders import placeholders
from fatsqsh.guest.recipe import InstallerName
from fatsqsh.guest.wheels import Wheel
from fatsqsh.guest.workspace import Program, Workspace, run_with_retries

# Where the Python under a venv may have a pip: its own, or the one that `ensurepip` would install.
_PIP_PLACES = (
    "lib/python{version}/site-packages/pip",
    "lib/python3/dist-packages/pip",
    "local/lib/python{version}/dist-packages/pip",
    "lib/python{version}/ensurepip/_bundled/pip-*.whl",
    "share/python-wheels/pip-*.whl",
)


class Installer:
    def __init__(self, workspace: Workspace, may_fetch_uv: bool = True) -> None:
        self.workspace = workspace
        self.python = ask_python(workspace.env)
        self.uv = self._choose_uv(may_fetch_uv)

    def install(
        self, arguments: Sequence[str], directory: Path, provided: Sequence[Wheel] = ()
    ) -> set[Record]:
        """`pip install`, with the `provided` wheels taken for installed. Returns what is new."""
        env = self.workspace.env
        program = uv.uv_pip_install(self.uv, self.python, env) if self.uv else self._pip_install()
        program = program._replace(command=[*program.command, *arguments], directory=directory)
        before = self.python.records()
        with placeholders(self.python, provided, for_uv=bool(self.uv)):
            run_with_retries(program)
        installed = self.python.records() - before
        forget_queries(installed)
        compile_bytecode(installed, env, self.workspace.workers)
        return installed

    def dry_run(self, arguments: Sequence[str]) -> None:
        """Always with pip, since uv does not report a package's metadata."""
        pip = self._pip_install()
        run_with_retries(pip._replace(command=[*pip.command, "--dry-run", "--no-deps", *arguments]))

    def _choose_uv(self, may_fetch: bool) -> str | None:
        """uv if the recipe asks for it, or if there is no pip to be had."""
        has_pip = self.python.has_pip or self._pip_to_borrow() is not None
        if has_pip and self.workspace.install.installer is InstallerName.PIP:
            return None
        if found := uv.find_uv(self.workspace):
            return found
        if not has_pip:
            message = (
                f"{self.python.executable} has no pip, and there is no uv; add one to the base"
            )
            raise InstallError(Cause.BASE, message)
        if may_fetch:
            pip = self._pip_install()
            target = str(self.workspace.scratch / uv.FETCHED_DIRECTORY)
            command = [*pip.command, "--target", target, "uv"]
            run_with_retries(Program("getting uv", command, pip.env))
        return uv.find_uv(self.workspace)

    def _pip_install(self) -> Program:
        source = pkgutil.get_data("fatsqsh.guest", "pip_launcher.py") or b""
        launcher = self.workspace.write("pip-launcher/launch.py", source.decode())
        env = dict(self.workspace.env)
        borrowed = None if self.python.has_pip else self._pip_to_borrow()
        if borrowed and borrowed.is_dir():
            # A script's directory is on its search path. The rest of that Python's packages is not.
            link = launcher.with_name("pip")
            link.unlink(missing_ok=True)
            link.symlink_to(borrowed)
        elif borrowed:
            env["PYTHONPATH"] = ":".join(filter(None, [str(borrowed), env.get("PYTHONPATH")]))
        return Program("pip", ["python3", "-B", str(launcher), "install", "--no-compile"], env)

    def _pip_to_borrow(self) -> Path | None:
        version = "{}.{}".format(*sys.version_info)
        for place in _PIP_PLACES:
            for path in Path(self.python.base_prefix).glob(place.format(version=version)):
                return path
        return None
