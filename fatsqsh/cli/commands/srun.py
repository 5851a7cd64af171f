"""`fatsqsh srun`"""

import os
import signal
from typing import Annotated, Unpack

import typer

from fatsqsh.cli.output import report_fallback
from fatsqsh.cli.parameters import Strict
from fatsqsh.cli.wrapping import WrappingCommand, wrapped_command
from fatsqsh.guest.errors import Cause
from fatsqsh.model.options import ACCOUNT, CPUS, MEM, PARTITION, TIME, BuilderOptions, Text
from fatsqsh.resolve.ensure import ensure
from fatsqsh.resolve.request import request_from
from fatsqsh.slurm.builder_options import builder_from, timeout_from
from fatsqsh.slurm.keepalive import keep_in_use
from fatsqsh.slurm.step import account_in, check_options, step
from fatsqsh.slurm.submit import submit
from fatsqsh.support import context, process
from fatsqsh.support.errors import Failure
from fatsqsh.support.option import read_options

SETTINGS = {
    "cls": WrappingCommand,
    "options_metavar": "[OPTIONS] [SRUN OPTIONS] -- CMD...",
    "context_settings": {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
        "help_option_names": ["--help"],
    },
}


class SrunOptions(BuilderOptions, total=False):
    """srun has a --partition and so on of its own, so the builder's begin with --builder-."""

    builder_partition: Annotated[Text, PARTITION._replace(stands_for="partition")]
    builder_account: Annotated[Text, ACCOUNT._replace(stands_for="account")]
    builder_time: Annotated[Text, TIME._replace(stands_for="time")]
    builder_cpus: Annotated[Text, CPUS._replace(stands_for="cpus")]
    builder_mem: Annotated[Text, MEM._replace(stands_for="mem")]


def command(call: typer.Context, strict: Strict = False, **options: Unpack[SrunOptions]) -> int:
    """Build, then run CMD in the image as a Slurm job step.

    Options that are not listed here go to srun. Outside an allocation, a
    CPU-only job builds the image before any GPU is asked for.

    Example:
      fatsqsh srun --gpus=8 -- python3 -m pytest /opt/src/App/tests
    """
    values = read_options(SrunOptions, options)
    check_options(call.args)
    request = request_from(values)
    srun = process.which("srun")
    if not srun:
        raise Failure(Cause.SLURM, "srun is not on PATH; `fatsqsh run` works without Slurm")

    allocated = bool(context.environ().get("SLURM_JOB_ID"))
    if allocated and request.arch == os.uname().machine:
        result = ensure(request)
    else:
        values.account = values.account or account_in(call.args)
        result = submit(request, builder_from(values), timeout_from(values), for_step=True)
    status = report_fallback(result, strict)
    if status:
        return status
    if result.skip_install and not allocated:
        keep_in_use(request.settings.cache_dir, result.key)

    job_step = step(request, result, call.args)
    words = ["srun", *job_step.options, *job_step.command, *wrapped_command(call)]
    # Python ignores these signals, and srun would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # From here on, the signals and the exit status are srun's own.
    return os.execve(srun, words, job_step.environment())
