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
from fatsqsh.model.request import Request, Settings
from fatsqsh.slurm.control import client_environment
from fatsqsh.support import process
from fatsqsh.support.errors import Failure

# The script first checks that its node computes our key, and so sees the same base and tarball.
# With `exec`, Slurm's SIGTERM at the time limit leaves fatsqsh the time to clean up.
_SCRIPT = """#!/bin/sh
exec >>"$FATSQSH_BUILDER_LOG" 2>&1
key=$(printf %s "$FATSQSH_BUILDER_RECIPE" | {command} key {options}) || {{
    echo 'fatsqsh: the builder cannot run fatsqsh on its node;' \\
        'name one that runs there with --builder-command'
    exit 1
}}
[ "$key" = {key} ] || {{
    echo "fatsqsh: the builder's key is $key, not {key};" \\
        'a local base or tarball must be on a shared file system'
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
    command = _sbatch_command(builder, job_name(request.key), log)
    script = _script(request, builder)
    sbatch = process.capture(command, _environment(request, log), script, seconds=120)
    # A site's plug-ins may print lines of their own before the last one, "ID" or "ID;CLUSTER".
    _, _, last_line = sbatch.stdout.strip().rpartition("\n")
    job, _, _ = last_line.partition(";")
    if sbatch.returncode or not job.isdecimal():
        problem = " ".join(sbatch.stderr.split()) or "sbatch printed no job id"
        advice = "check its partition, account and limits"
        raise Failure(Cause.SLURM, f"cannot submit the builder: {problem}; {advice}")
    return job


def _script(request: Request, builder: Builder) -> str:
    options = ["--recipe=/dev/stdin"]
    options += [f"--profile={name}" for name in request.recipe.profiles]
    if request.settings.refresh:
        options.append("--refresh")
    return _SCRIPT.format(
        command=shlex.join(builder.builder_command), options=shlex.join(options), key=request.key
    )


def _sbatch_command(builder: Builder, name: str, log: Path) -> list[str]:
    command = ["sbatch", "--nodes=1", "--ntasks=1", f"--cpus-per-task={builder.cpus}"]
    optional = {
        "--partition": builder.partition,
        "--account": builder.account,
        "--time": builder.time,
        "--mem": builder.mem,
    }
    command += [f"{option}={value}" for option, value in optional.items() if value]
    command += builder.sbatch_arg
    # The last of two options wins, so the user's cannot override those that we depend on.
    command += ["--parsable", "--export=ALL", f"--job-name={name}"]
    command += ["--open-mode=append", f"--output={_output_pattern(log)}"]
    return command


def _output_pattern(log: Path) -> str:
    """`log` as sbatch spells a file's name."""
    if "\\" in str(log):
        # It has no way to spell a backslash. The script opens the log by itself in any case.
        return "/dev/null"
    return str(log).replace("%", "%%")


def _environment(request: Request, log: Path) -> dict[str, str]:
    """The caller's variables, with those of fatsqsh replaced by what this request says."""
    inherited = {
        name: value
        for name, value in client_environment().items()
        if not name.startswith("FATSQSH_")
    }
    ours = {
        "FATSQSH_BASE": request.base.address,
        "FATSQSH_TARBALL": request.tarball.address,
        "FATSQSH_TARBALL_ID": request.tarball_id,
        "FATSQSH_SHA256": request.sha256,
        "FATSQSH_ARCH": request.arch,
        "FATSQSH_BUILDER_RECIPE": request.recipe.text,
        "FATSQSH_BUILDER_LOG": log,
        **settings_variables(request.settings),
    }
    return inherited | {name: str(value) for name, value in ours.items() if value}


def settings_variables(settings: Settings) -> dict[str, object]:
    """The variable of each setting, with a value that the command line reads back the same."""
    return {
        "FATSQSH_CACHE_DIR": settings.cache_dir,
        "FATSQSH_WORK_DIR": settings.work_dir,
        "FATSQSH_RUNTIME": settings.runtime,
        "FATSQSH_METHOD": settings.method,
        "FATSQSH_REFRESH": settings.refresh,
        "FATSQSH_LOCK_TIMEOUT": _duration(settings.lock_timeout),
        "FATSQSH_BUILD_TIMEOUT": _duration(settings.build_timeout),
        "FATSQSH_CACHE_TIMEOUT": _duration(settings.cache_timeout),
        "FATSQSH_NETWORK_TIMEOUT": _duration(settings.network_timeout),
        "FATSQSH_TAKEOVER_AFTER": _duration(settings.takeover_after),
        "FATSQSH_RETRY_AFTER": _duration(settings.retry_after),
        "FATSQSH_DEPS_MAX_AGE": _duration(settings.deps_max_age),
        "FATSQSH_MAX_UNPACKED_SIZE": settings.max_unpacked_size,
        "FATSQSH_MAX_MEMBERS": settings.max_members,
    }


def _duration(seconds: float) -> str:
    return f"{seconds:f}s"
