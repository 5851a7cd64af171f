"""Installs packages into the job's Python, with pip or uv."""

from __future__ import annotations

import pkgutil
import sys
from pathlib import Path
from typing import Sequence

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.installing import uv
from fatsqsh.guest.installing.bytecode import compiling
from fatsqsh.guest.installing.packages import Record, ask_python, forget_queries
from fatsqsh.guest.installing.placeholders import placeholders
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
        return self.run(program, provided)

    def run(self, program: Program, provided: Sequence[Wheel] = ()) -> set[Record]:
        """Run a command that installs packages, and compile them. Returns what is new."""
        before = self.python.records()
        compiler = compiling(self.python, self.workspace.env, self.workspace.workers)
        with compiler, placeholders(self.python, provided, for_uv=bool(self.uv)):
            run_with_retries(program)
        installed = self.python.records() - before
        forget_queries(installed)
        return installed

    def dry_run(self, arguments: Sequence[str]) -> None:
        """Always with pip, since uv does not report a package's metadata."""
        pip = self._pip_install()
        run_with_retries(pip._replace(command=[*pip.command, "--dry-run", "--no-deps", *arguments]))

    def require_uv(self, versions: str = "") -> str:
        """Use uv, whatever the recipe asks for. `versions` is a specifier such as >=0.9."""
        self.uv = uv.find_uv(self.workspace, versions) or self._fetch_uv(versions)
        if self.uv is None:
            raise InstallError(Cause.BASE, "uv does not run in this image; add one to the base")
        return self.uv

    def _choose_uv(self, may_fetch: bool) -> str | None:
        """uv if the recipe asks for it, or if there is no pip to be had."""
        has_pip = self._can_run_pip()
        if has_pip and self.workspace.install.installer is InstallerName.PIP:
            return None
        if found := uv.find_uv(self.workspace):
            return found
        if has_pip and not may_fetch:
            return None
        return self._fetch_uv()

    def _can_run_pip(self) -> bool:
        return self.python.has_pip or self._pip_to_borrow() is not None

    def _fetch_uv(self, versions: str = "") -> str | None:
        if not self._can_run_pip():
            problem = f"{self.python.executable} has no pip, and there is no uv{versions}"
            raise InstallError(Cause.BASE, f"{problem}; add one to the base")
        pip = self._pip_install()
        target = str(self.workspace.scratch / uv.FETCHED_DIRECTORY)
        command = [*pip.command, "--upgrade", "--target", target, f"uv{versions}"]
        env = dict(pip.env)
        if mirror := env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL"):
            env.setdefault("PIP_INDEX_URL", uv.split_index(mirror)[1])
        run_with_retries(Program("getting uv", command, env))
        return uv.find_uv(self.workspace, versions)

    def _pip_install(self) -> Program:
        source = pkgutil.get_data("fatsqsh.guest.installing", "pip_launcher.py") or b""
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
