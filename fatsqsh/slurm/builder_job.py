"""Submits a CPU-only batch job that builds a request, and hands the request over to it."""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple

from fatsqsh.bake.handover import Handover
from fatsqsh.bake.read_request import BUILDER_REQUEST
from fatsqsh.cache.directory import Cache
from fatsqsh.core import process
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import HEADER_VARIABLE
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import Request
from fatsqsh.core.units import HOUR, MINUTE
from fatsqsh.core.values import Values
from fatsqsh.slurm import control
from fatsqsh.slurm.control import client_environment, value_in
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.sources.readers import readers_of_inputs
from fatsqsh.sources.revision import revision_of

# The job's time limit exceeds --build-timeout by this much, so the builder can report a timeout.
_SPARE_MINUTES = 10
# "ID" or "ID;CLUSTER", or sbatch's usual sentence if a site's wrapper has dropped --parsable.
_JOB_ID = re.compile(r"^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?\s*$", re.M)

# With `exec`, Slurm's SIGTERM at the time limit leaves fatsqsh the time to clean up.
_BATCH_SCRIPT = """#!/bin/sh
exec >>"$FATSQSH_BUILDER_LOG" 2>&1
{command} --version >/dev/null || {{
    echo 'fatsqsh: the builder cannot run fatsqsh on its node;' \\
        'name one that runs there with --builder-command'
    exit 1
}}
exec {command} build --no-config --strict --format json
"""


class Builder(NamedTuple):
    """What the builder job asks Slurm for."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    cpus: int = 2
    mem: str | None = None
    sbatch_arg: Sequence[str] = ()
    builder_command: Sequence[str] = (sys.executable, "-P", "-m", "fatsqsh")

    @property
    def has_time_limit(self) -> bool:
        return bool(self.time or value_in(self.sbatch_arg, "--time", "-t"))


def job_name(key: str) -> str:
    return f"fatsqsh-{key}"


def submit_builder_job(
    request: Request, builder: Builder, log: Path, with_default_time: bool = True
) -> str:
    """Submit the job, and return its id."""
    name = job_name(request.key)
    script, environment = builder_script(request, builder.builder_command, log)

    def submit(time: str | None) -> CompletedProcess[str]:
        command = _sbatch_command(builder._replace(time=time), name, log)
        return process.capture(command, environment, script, seconds=120)

    if builder.has_time_limit or not with_default_time:
        sbatch = submit(builder.time)
    else:
        sbatch = submit(str(_default_minutes(request, builder)))
        if sbatch.returncode and "time limit" in sbatch.stderr:
            # A QOS or an account has a lower limit, which we cannot see. Let Slurm pick the limit.
            sbatch = submit(None)

    job = _submitted_job(sbatch, name)
    if not job:
        problem = " ".join(sbatch.stderr.split()) or "sbatch printed no job id"
        advice = "check its partition, account and limits"
        raise Failure(Cause.SLURM, f"cannot submit the builder: {problem}; {advice}")
    return job


def _default_minutes(request: Request, builder: Builder) -> int:
    """The job needs a time limit, because Slurm never backfills a job that has none."""
    wanted = math.ceil(request.settings.build_timeout / MINUTE) + _SPARE_MINUTES
    partitions = value_in(builder.sbatch_arg, "--partition", "-p") or builder.partition
    return min([wanted, *control.partition_minutes(partitions)])


def _submitted_job(sbatch: CompletedProcess[str], name: str) -> str | None:
    """A site's wrapper may print anything around the id, and fail after it has submitted."""
    printed: list[str] = _JOB_ID.findall(sbatch.stdout)
    if len(printed) == 1 and not sbatch.returncode:
        return printed[0]
    if not printed and sbatch.returncode:
        return None
    return control.newest_job(name)


def _sbatch_command(builder: Builder, name: str, log: Path) -> list[str]:
    command = ["sbatch", "--nodes=1", "--ntasks=1", f"--cpus-per-task={builder.cpus}"]
    optional = {
        "--partition": builder.partition,
        "--account": builder.account,
        "--qos": builder.qos,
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
    """`log`, escaped as a file name pattern for sbatch's --output."""
    if "\\" in str(log):
        # A pattern cannot express a backslash. The script opens the log itself anyway.
        return "/dev/null"
    return str(log).replace("%", "%%")


def builder_from(values: Values) -> Builder:
    return values.laid_over(Builder())


def timeout_from(values: Values) -> float | None:
    """Seconds to wait for the builder job, or None for --no-wait."""
    if getattr(values, "no_wait", False):
        return None
    if values.timeout is None:
        return HOUR
    return float(values.timeout)


class BuilderScript(NamedTuple):
    script: str
    environment: dict[str, str]


def builder_script(request: Request, command: Sequence[str], log: Path) -> BuilderScript:
    """`command` runs fatsqsh on the builder's node, and its output goes to `log`."""
    # The builder may not see the files of the recipe and the checkout, so their modes count here.
    readers = readers_of_inputs(Cache.of(request.settings), request)
    request = request._replace(readers=readers, revision=revision_of(request), job=None)
    handover = Handover(request).as_variables(BUILDER_REQUEST, not keep_snapshot(request))
    inherited = {
        name: value
        for name, value in client_environment().items()
        if name == HEADER_VARIABLE or not name.startswith("FATSQSH_")
    }
    environment = inherited | handover | {"FATSQSH_BUILDER_LOG": str(log)}
    return BuilderScript(_BATCH_SCRIPT.format(command=shlex.join(command)), environment)
