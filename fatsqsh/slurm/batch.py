"""Submits a CPU-only batch job that builds a request."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Request
from fatsqsh.slurm import control
from fatsqsh.slurm.handover import hand_over
from fatsqsh.slurm.words import value_in
from fatsqsh.support import process
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import MINUTE

# A job outlasts --build-timeout by this much, so that the builder can say why it stops.
_SPARE_MINUTES = 10
# "ID" or "ID;CLUSTER", or sbatch's line for people where a wrapper has dropped --parsable.
_JOB_ID = re.compile(r"^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?\s*$", re.M)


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


def start(request: Request, builder: Builder, log: Path, with_default_time: bool = True) -> str:
    """Submit the job, and return its id."""
    name = job_name(request.key)
    handover = hand_over(request, builder.builder_command, log)

    def submit(time: str | None) -> CompletedProcess[str]:
        command = _sbatch_command(builder._replace(time=time), name, log)
        return process.capture(command, handover.environment, handover.script, seconds=120)

    if builder.has_time_limit or not with_default_time:
        sbatch = submit(builder.time)
    else:
        sbatch = submit(str(_default_minutes(request, builder)))
        if sbatch.returncode and "time limit" in sbatch.stderr:
            # A QOS or an account allows less, which we cannot see. Slurm then picks the limit.
            sbatch = submit(None)

    job = _submitted_job(sbatch, name)
    if not job:
        problem = " ".join(sbatch.stderr.split()) or "sbatch printed no job id"
        advice = "check its partition, account and limits"
        raise Failure(Cause.SLURM, f"cannot submit the builder: {problem}; {advice}")
    return job


def _default_minutes(request: Request, builder: Builder) -> int:
    """A job without a limit counts as endless, so Slurm never fits it into a gap."""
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
    """`log` as sbatch spells a file's name."""
    if "\\" in str(log):
        # It has no way to spell a backslash. The script opens the log by itself in any case.
        return "/dev/null"
    return str(log).replace("%", "%%")
