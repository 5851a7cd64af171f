"""`fatsqsh srun`"""

import os
import signal
from typing import Annotated, Unpack

import typer

from fatsqsh.cli.output import report_fallback
from fatsqsh.cli.parameters import Strict
from fatsqsh.cli.wrapping import WrappingCommand, wrapped_command
from fatsqsh.guest.errors import Cause
from fatsqsh.launch.directory import Start, start_of
from fatsqsh.model.options import (
    ACCOUNT,
    CONTAINER,
    CPUS,
    MEM,
    PARTITION,
    QOS,
    TIME,
    BuilderOptions,
    LaunchOptions,
    Text,
)
from fatsqsh.model.request import Launcher, Request
from fatsqsh.model.result import Answer
from fatsqsh.resolve.ensure import ensure
from fatsqsh.resolve.request import request_from
from fatsqsh.slurm.builder_options import builder_from, timeout_from
from fatsqsh.slurm.in_allocation import build_in_allocation, is_off_the_nodes
from fatsqsh.slurm.keepalive import keep_in_use
from fatsqsh.slurm.launcher import choose_launcher, container_words, step_through_enter
from fatsqsh.slurm.step import check_options, step
from fatsqsh.slurm.submit import submit
from fatsqsh.slurm.words import value_in
from fatsqsh.support import context, process
from fatsqsh.support.errors import Failure
from fatsqsh.support.option import Option, Values, one_of, read_options

SETTINGS = {
    "cls": WrappingCommand,
    "options_metavar": "[OPTIONS] [SRUN OPTIONS] -- CMD...",
    "context_settings": {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
        "help_option_names": ["--help"],
    },
}


class SrunOptions(BuilderOptions, LaunchOptions, total=False):
    """srun has a --partition and so on of its own, so the builder's begin with --builder-."""

    launcher: Annotated[
        Text,
        Option(CONTAINER, "auto|pyxis|enroot", "What starts it; see the manual.", one_of(Launcher)),
    ]
    builder_partition: Annotated[Text, PARTITION._replace(stands_for="partition")]
    builder_account: Annotated[Text, ACCOUNT._replace(stands_for="account")]
    builder_qos: Annotated[Text, QOS._replace(stands_for="qos")]
    builder_time: Annotated[Text, TIME._replace(stands_for="time")]
    builder_cpus: Annotated[Text, CPUS._replace(stands_for="cpus")]
    builder_mem: Annotated[Text, MEM._replace(stands_for="mem")]


def command(call: typer.Context, strict: Strict = False, **options: Unpack[SrunOptions]) -> int:
    """Build, then run CMD in the image as a Slurm job step.

    Options that are not listed here go to srun. Outside an allocation, a
    CPU-only job builds the image before any GPU is asked for.

    Example:
      fatsqsh srun --gpus=8 -- python3 -m pytest /opt/src/App/tests
      fatsqsh srun --base base.sqsh --package einops -- python3 train.py
    """
    values = read_options(SrunOptions, options)
    check_options(call.args)
    launcher = choose_launcher(values.launcher, values.layered)
    if launcher is Launcher.PYXIS:
        values.layered = False  # pyxis cannot stack layers
    else:
        container_words(call.args)  # a mistake should not cost a build
    request = request_from(values)
    srun = process.which("srun")
    if not srun:
        raise Failure(Cause.SLURM, "srun is not on PATH; `fatsqsh run` works without Slurm")

    result = _get_image(request, values, call.args)
    status = report_fallback(result, strict)
    if status:
        return status
    if not context.environ().get("SLURM_JOB_ID"):
        for slot in result.slots:
            keep_in_use(request.settings.cache_dir, slot)

    wrapped = wrapped_command(call)
    if launcher is Launcher.PYXIS:
        start = _start_of(request, call.args)
        job_step = step(request, result, call.args, shared=start.mounts)
        wrapped = start.command(wrapped)
    else:
        job_step = step_through_enter(request, call.args, builder_from(values).builder_command)
    words = ["srun", *job_step.options, *job_step.command, *wrapped]
    # Python ignores these signals, and srun would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # From here on, the signals and the exit status are srun's own.
    return os.execve(srun, words, job_step.environment())


def _start_of(request: Request, srun_options: list[str]) -> Start:
    """A user who names the container's directory gets that, and no mount."""
    inherited = context.environ().get("PYXIS_CONTAINER_WORKDIR")
    if inherited or value_in(srun_options, "--container-workdir"):
        return Start()
    return start_of(request, value_in(srun_options, "--chdir", "-D") or ".")


def _get_image(request: Request, values: Values, srun_options: list[str]) -> Answer:
    """A build always runs on a compute node."""
    job = context.environ().get("SLURM_JOB_ID")
    if job and is_off_the_nodes():
        return build_in_allocation(request, job, builder_from(values).builder_command)
    if job and request.arch == os.uname().machine:
        return ensure(request)
    values.account = values.account or value_in(srun_options, "--account", "-A")
    return submit(request, builder_from(values), timeout_from(values), for_step=True)
