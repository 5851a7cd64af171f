"""Runs a command in a container on this machine."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.launch.job import START, TO_WORKING_DIRECTORY, job_inputs
from fatsqsh.launch.root import job_root
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.host_mounts import host_uv
from fatsqsh.runtime.protocol import Container, Mount
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.support import context, process

_SCRIPT = f"""
echo $$ >{HOST_MOUNT_DIR}/pid
{TO_WORKING_DIRECTORY}
. {HOST_MOUNT_DIR}/variables
{START}
"""
_FROM_CALLER = ("TERM", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID")


def run(
    request: Request,
    result: Answer,
    command: list[str],
    variables: dict[str, str],
    mounts: list[Mount],
) -> int:
    """Start `result`'s image, run the install script and then `command`, and return its status."""
    runtime = choose_runtime(request.settings.runtime)
    with (
        work_directory(request.settings.work_dir) as work,
        job_root(request, result, runtime, work) as (root, result),
    ):
        ours, host_mounts = job_inputs(request, result)
        exchange = work / "exchange"
        _write_variables(exchange, variables, ours)
        mounts = [
            Mount(str(exchange), HOST_MOUNT_DIR, writable=True),
            *host_mounts,
            *host_uv(),
            *mounts,
        ]
        container = Container(root.path, _SCRIPT, command, mounts, for_job=True)
        (work / "runtime").mkdir()
        launch = runtime.launch(container, work / "runtime")
        command = [*root.enter, *launch.command]
        return process.foreground(command, launch.env, lambda: _command_pid(exchange))


def _write_variables(exchange: Path, given: dict[str, str], ours: dict[str, str]) -> None:
    environ = context.environ()
    variables = {name: environ[name] for name in _FROM_CALLER if name in environ} | given | ours
    # After a fallback, the image's new variables must not replace those that the caller gave.
    variables["FATSQSH_OWN_VARIABLES"] = ",".join(given)
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    exchange.mkdir()
    (exchange / "variables").write_bytes(os.fsencode(exports))


def _command_pid(exchange: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((exchange / "pid").read_text())
    return None
