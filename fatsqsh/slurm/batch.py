"""Hands a request to a CPU-only batch job.

Other users can see a job's arguments, so the request travels in its environment.
"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Request
from fatsqsh.resolve.lookup import base_name
from fatsqsh.slurm.control import client_environment
from fatsqsh.support import process
from fatsqsh.support.errors import Failure

# With `exec`, Slurm's SIGTERM at the time limit leaves fatsqsh the time to clean up.
_SCRIPT = """#!/bin/sh
exec >>"$FATSQSH_BUILDER_LOG" 2>&1
key=$(printf %s "$FATSQSH_BUILDER_RECIPE" | {command} key {options}) || {{
    echo 'fatsqsh: the builder cannot run fatsqsh on its node; name one that runs there with --builder-command'
    exit 1
}}
[ "$key" = {key} ] || {{
    echo "fatsqsh: the builder's key is $key, not {key}; a local base or tarball must be on a shared file system"
    exit 1
}}
exec {command} build --strict --format json {options} <<END
$FATSQSH_BUILDER_RECIPE
END
"""


class Builder(NamedTuple):
    """What the builder job asks Slurm for."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    cpus: int = 2
    mem: str | None = None
    sbatch_arg: Sequence[str] = ()
    builder_command: Sequence[str] = (sys.executable, "-P", "-m", "fatsqsh")


def job_name(key: str) -> str:
    return f"fatsqsh-{key}"


def start(request: Request, builder: Builder, log: Path) -> str:
    """Submit the job, and return its id."""
    options = ["--recipe=/dev/stdin", *(f"--profile={name}" for name in request.recipe.profiles)]
    options += ["--refresh"] if request.settings.refresh else []
    script = _SCRIPT.format(
        command=shlex.join(builder.builder_command), options=shlex.join(options), key=request.key
    )
    asked = {
        "partition": builder.partition,
        "account": builder.account,
        "time": builder.time,
        "mem": builder.mem,
    }
    command = ["sbatch", "--nodes=1", "--ntasks=1", f"--cpus-per-task={builder.cpus}"]
    command += [
        *(f"--{name}={value}" for name, value in asked.items() if value),
        *builder.sbatch_arg,
    ]
    # Slurm has no way to spell a backslash in this name. The script opens the log by itself in any case.
    output = "/dev/null" if "\\" in str(log) else str(log).replace("%", "%%")
    command += [
        "--parsable",
        "--export=ALL",
        f"--job-name={job_name(request.key)}",
        "--open-mode=append",
    ]
    answer = process.capture(
        [*command, f"--output={output}"], _environment(request, log), script, seconds=120
    )
    job = answer.stdout.strip().rpartition("\n")[2].partition(";")[0]
    if answer.returncode or not job.isdecimal():
        problem = " ".join(answer.stderr.split()) or "sbatch printed no job id"
        raise Failure(
            Cause.SLURM,
            f"cannot submit the builder: {problem}; check its partition, account and limits",
        )
    return job


def _environment(request: Request, log: Path) -> dict[str, str]:
    ours = {
        "base": base_name(request.base),
        "tarball": request.tarball_address,
        "tarball_id": request.tarball_id,
        "sha256": request.sha256,
        "arch": request.arch,
        "builder_recipe": request.recipe.text,
        "builder_log": str(log),
    }
    for name, value in request.settings._asdict().items():
        is_time = name.endswith(("_timeout", "_after", "_age"))
        ours[name] = f"{value:f}s" if is_time else str(value or "")
    inherited = {
        name: value
        for name, value in client_environment().items()
        if not name.startswith("FATSQSH_")
    }
    return inherited | {f"FATSQSH_{name.upper()}": value for name, value in ours.items() if value}
