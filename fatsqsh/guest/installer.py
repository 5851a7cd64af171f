"""Calls pip or uv."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.packages import compile_bytecode, forget_queries, records
from fatsqsh.guest.recipe import InstallerName
from fatsqsh.guest.variables import uv_environment
from fatsqsh.guest.workspace import Workspace

_PIP_INSTALL = ("python3", "-m", "pip", "install")


def install(workspace: Workspace, arguments: list[str], directory: Path, uv: str | None) -> None:
    """Run `pip install`, or the same with `uv`, and compile what it installed."""
    before = records(workspace.env)
    if uv:
        python = shutil.which("python3", path=workspace.env["PATH"]) or "python3"
        command = [uv, "pip", "install", "--python", python]
        if workspace.env.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on"):
            command.append("--no-index")
        workspace.run(command + arguments, directory, "uv", uv_environment(workspace.env))
    else:
        workspace.run([*_PIP_INSTALL, "--no-compile", *arguments], directory, "pip")
    changed = records(workspace.env) - before
    forget_queries(changed)
    compile_bytecode(changed, workspace.env, workspace.workers)


def find_uv(workspace: Workspace, fetch: bool) -> str | None:
    """If the recipe asks for uv: the image's, the host's, or with `fetch` one from the index."""
    if workspace.install.installer is not InstallerName.UV:
        return None
    target = workspace.scratch / "uv"
    fetched = str(target / "bin/uv")
    in_image = shutil.which("uv", path=workspace.env["PATH"])
    for candidate in (in_image, f"{HOST_MOUNT_DIR}/uv", fetched):
        if candidate and _runs(candidate):
            return candidate
    if not fetch:
        return None
    workspace.run([*_PIP_INSTALL, "--target", str(target), "uv"], Path("/"), "getting uv")
    return fetched


def _runs(program: str) -> bool:
    return not subprocess.call(["sh", "-c", '"$0" --version >/dev/null 2>&1', program])
