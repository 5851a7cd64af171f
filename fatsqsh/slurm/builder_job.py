"""Submits a CPU-only batch job that builds a request, and hands the request over to it.

The request travels in the job's environment, because other users can see a job's arguments. Any new
field of a request must be handed over here too, or the builder computes a different key.
"""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.bake.read_request import HANDED_OVER_VARIABLE, HandedOver
from fatsqsh.cache.directory import Cache
from fatsqsh.core import context, process
from fatsqsh.core.errors import Failure
from fatsqsh.core.options import Values
from fatsqsh.core.process import in_parts, joined_parts
from fatsqsh.core.request import Request, Settings
from fatsqsh.core.units import HOUR, MINUTE
from fatsqsh.portable.constants import HEADER_VARIABLE
from fatsqsh.portable.errors import Cause
from fatsqsh.slurm import control
from fatsqsh.slurm.control import client_environment, value_in
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.sources.readers import readers_of_inputs

# The job's time limit exceeds --build-timeout by this much, so the builder can report a timeout.
_SPARE_MINUTES = 10
# "ID" or "ID;CLUSTER", or sbatch's usual sentence if a site's wrapper has dropped --parsable.
_JOB_ID = re.compile(r"^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?\s*$", re.M)

# The script first checks that its node computes our key, and so sees the same base and tarball.
# With `exec`, Slurm's SIGTERM at the time limit leaves fatsqsh the time to clean up.
_BATCH_SCRIPT = """#!/bin/sh
exec >>"$FATSQSH_BUILDER_LOG" 2>&1
fatsqsh_recipe={recipe}
key=$(printf %s "$fatsqsh_recipe" | {command} key {options}) || {{
    echo 'fatsqsh: the builder cannot run fatsqsh on its node;' \\
        'name one that runs there with --builder-command'
    exit 1
}}
[ "$key" = {key} ] || {{
    echo "fatsqsh: the builder's key is $key, not {key};" \\
        'a local base, tarball or directory of wheels must be on a shared file system'
    exit 1
}}
exec {command} build --strict --format json {options} <<END
$fatsqsh_recipe
END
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
    handover = hand_over(request, builder.builder_command, log)

    def submit(time: str | None) -> CompletedProcess[str]:
        command = _sbatch_command(builder._replace(time=time), name, log)
        return process.capture(command, handover.environment, handover.script, seconds=120)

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


class Handover(NamedTuple):
    script: str
    environment: dict[str, str]


def hand_over(request: Request, command: Sequence[str], log: Path) -> Handover:
    """`command` runs fatsqsh on the builder's node, and its output goes to `log`."""
    recipe = in_parts("FATSQSH_BUILDER_RECIPE", request.recipe.text)
    script = _BATCH_SCRIPT.format(
        recipe=joined_parts(recipe),
        command=shlex.join(command),
        options=shlex.join(_build_options(request)),
        key=request.key,
    )
    handed = in_parts(HANDED_OVER_VARIABLE, _handed_over(request).dumps())
    return Handover(script, _builder_environment(request, log) | recipe | handed)


def _handed_over(request: Request) -> HandedOver:
    """Without a snapshot, the builder reads the checkout itself. A change then alters the key."""
    handed = HandedOver(
        additions=request.recipe.additions,
        stale_build=request.stale_build,
        variables={variable.name: variable.value for variable in request.variables},
        readers=readers_of_inputs(Cache.of(request.settings), request),
    )
    checkout = request.checkout
    if not checkout or not keep_snapshot(request):
        return handed
    return replace(
        handed,
        content=checkout.content,
        whole_content=checkout.whole_content,
        planned_content=checkout.planned_content,
        git=checkout.git,
    )


def _build_options(request: Request) -> list[str]:
    options = ["--recipe=/dev/stdin"]
    options += [f"--profile={name}" for name in request.recipe.profiles]
    if request.settings.refresh:
        options.append("--refresh")
    return options


def _builder_environment(request: Request, log: Path) -> dict[str, str]:
    """The caller's variables, with those of fatsqsh replaced by what this request says."""
    inherited = {
        name: value
        for name, value in client_environment().items()
        if not name.startswith("FATSQSH_")
    }
    ours = {
        "FATSQSH_BASE": request.base.address,
        "FATSQSH_TARBALL": request.tarball and request.tarball.address,
        HEADER_VARIABLE: context.environ().get(HEADER_VARIABLE),
        "FATSQSH_SOURCE": request.checkout and request.checkout.path,
        "FATSQSH_LIVE": request.is_live,
        "FATSQSH_TARBALL_ID": request.tarball_id,
        "FATSQSH_SHA256": request.sha256,
        "FATSQSH_ARCH": request.arch,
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
        "FATSQSH_OFFLINE": settings.offline,
        "FATSQSH_LAYERED": settings.layered,
        "FATSQSH_UNPACK": settings.unpack,
        "FATSQSH_READ_AHEAD": settings.read_ahead,
        "FATSQSH_KERNEL_CACHE": settings.kernel_cache,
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
