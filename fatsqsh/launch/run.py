"""Runs a command in a container on this machine."""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.roots import Root
from fatsqsh.container.runtime import Container, Mount
from fatsqsh.container.site import unshares_pids
from fatsqsh.core import context, process, report
from fatsqsh.core.constants import HOST_MOUNT_DIR, is_under_tmp
from fatsqsh.core.request import Answer, Request
from fatsqsh.core.units import show_some
from fatsqsh.launch.gpus import GPU_VARIABLES, require_driver
from fatsqsh.launch.job import (
    START,
    TO_WORKING_DIRECTORY,
    live_mounts,
    warn_of_discarded_writes,
)
from fatsqsh.launch.start import prepare

_CONTAINER_SCRIPT = f"""
echo $$ >{HOST_MOUNT_DIR}/pid
cd /
{TO_WORKING_DIRECTORY}
. {HOST_MOUNT_DIR}/variables
{START}
"""
_INHERITED = ("TERM", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID")
_CACHE_OF_A_TOOL = re.compile(r"__pycache__/|\.\w+_cache/")
_MOST_NAMED = 10


def run(
    request: Request,
    result: Answer,
    strict: bool,
    command: list[str],
    variables: dict[str, str],
    mounts: list[Mount],
) -> int:
    """Start `result`'s image, run the job script and then `command`, and return its status."""
    runtime = choose_runtime(request.settings.runtime)
    # Enroot's hook for the driver runs before the job has its variables.
    for_hooks = {name: variables[name] for name in variables if name.startswith("NVIDIA_")}
    require_driver(runtime.name, {**context.environ(), **for_hooks})
    with prepare(request, result, runtime, strict) as job:
        root = job.root
        exchange = root.work / "exchange"
        _write_variables(exchange, variables, job.variables)
        # The kernel store is mounted within the exchange directory, so that comes first.
        job.mounts.insert(0, Mount(str(exchange), HOST_MOUNT_DIR, writable=True))
        mounts = [*live_mounts(request), *mounts]
        launch = job.launch(Container(_CONTAINER_SCRIPT, command, mounts, for_job=True))

        def signal_target() -> int | None:
            if unshares_pids():  # the pid inside the container would name another process here
                return None
            return command_pid(exchange)

        # Only an overlay has the job's writes apart from all other files.
        source_dir = request.recipe.install.source_dir
        is_visible = root.changes != root.path and not is_under_tmp(source_dir)
        if not is_visible:
            warn_of_discarded_writes(request)
        status = process.foreground(launch.command, {**launch.env, **for_hooks}, signal_target)
        if is_visible and request.checkout and not request.is_live:
            _name_discarded_writes(root, source_dir)
        return status


def _name_discarded_writes(root: Root, source_dir: str) -> None:
    top = root.changes / source_dir.lstrip("/")
    written = [path for path in top.rglob("*") if path.is_file() and path.stat().st_size]
    names = sorted(str(path.relative_to(top)) for path in written)
    names = [name for name in names if not _CACHE_OF_A_TOOL.search(name)]
    if names:
        shown = show_some(names, _MOST_NAMED)
        report.note(f"discarding what the job wrote under {source_dir}: {shown}; --live keeps it")


def _write_variables(exchange: Path, given: dict[str, str], ours: dict[str, str]) -> None:
    environ = context.environ()
    given = {name: environ[name] for name in GPU_VARIABLES if name in environ} | given
    variables = {name: environ[name] for name in _INHERITED if name in environ} | given | ours
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    exchange.mkdir()
    (exchange / "variables").write_bytes(os.fsencode(exports))


def command_pid(exchange: Path) -> int | None:
    """The pid of the container's first process. None until that process has written it."""
    with suppress(OSError, ValueError):
        return int((exchange / "pid").read_text())
    return None
