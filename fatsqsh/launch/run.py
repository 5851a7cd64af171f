"""Runs a command in a container on this machine."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path

from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.site import unshares_pids
from fatsqsh.core import context, process
from fatsqsh.core.constants import HOST_MOUNT_DIR
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.gpus import GPU_VARIABLES
from fatsqsh.launch.job import START, TO_WORKING_DIRECTORY
from fatsqsh.launch.start import prepare

_CONTAINER_SCRIPT = f"""
echo $$ >{HOST_MOUNT_DIR}/pid
cd /
{TO_WORKING_DIRECTORY}
. {HOST_MOUNT_DIR}/variables
{START}
"""
_INHERITED = ("TERM", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID")


def run(
    request: Request, result: Answer, options: ContainerOptions, strict: bool, command: list[str]
) -> int:
    """Start `result`'s image, run the job script and then `command`, and return its status."""
    runtime = choose_runtime(request.settings.runtime)
    with prepare(request, result, runtime, strict, options) as job:
        exchange = job.root.work / "exchange"
        _write_variables(exchange, job.variables)
        # The kernel store is mounted within the exchange directory, so that comes first.
        first = [Mount(str(exchange), HOST_MOUNT_DIR, writable=True)]
        launch = job.launch(_CONTAINER_SCRIPT, job.view.command(command), options, first)

        def signal_target() -> int | None:
            if unshares_pids():  # the pid inside the container would name another process here
                return None
            return command_pid(exchange)

        return process.foreground(launch.command, launch.env, signal_target)


def _write_variables(exchange: Path, ours: dict[str, str]) -> None:
    environ = context.environ()
    inherited = {name: environ[name] for name in (*_INHERITED, *GPU_VARIABLES) if name in environ}
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in (inherited | ours).items()]
    exchange.mkdir()
    (exchange / "variables").write_bytes(os.fsencode("".join(lines)))


def command_pid(exchange: Path) -> int | None:
    """The pid of the container's first process. None until that process has written it."""
    with suppress(OSError, ValueError):
        return int((exchange / "pid").read_text())
    return None
