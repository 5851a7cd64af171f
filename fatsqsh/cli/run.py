"""`fatsqsh run`"""

from typing import Unpack

import typer

from fatsqsh.bake.ensure import ensure
from fatsqsh.cli.console import set_verbose
from fatsqsh.cli.output import report_fallback
from fatsqsh.cli.parameters import Strict, Verbose, WrappingCommand, wrapped_command
from fatsqsh.core.options import RunOptions
from fatsqsh.core.values import read_options
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.job import require_sources
from fatsqsh.launch.job_request import answered, exact_job, job_request, job_setup
from fatsqsh.launch.run import run
from fatsqsh.slurm.keepalive import keep_in_use_with

RUN_SETTINGS = {"cls": WrappingCommand, "options_metavar": "[OPTIONS] -- CMD..."}


def run_command(
    call: typer.Context,
    strict: Strict = False,
    verbose: Verbose = False,
    **options: Unpack[RunOptions],
) -> int:
    """Build, then run CMD in the image on this machine.

    CMD sees your home and this directory, and gets only the variables of --env.
    If the cache fails, it builds for this run alone. The exit status is CMD's.

    Example:
      fatsqsh run -- python3 train.py
      fatsqsh run --base base.sqsh --tarball app.tar.gz -- pytest /opt/src
    """
    set_verbose(verbose)
    values = read_options(RunOptions, options)
    require_sources(values.mount)
    job = job_setup(values, values.chdir)._replace(may_start_in_image=bool(values.chdir))
    if values.key:
        request, result = exact_job(values, job)
    else:
        values.layered = values.layered is not False
        request, result = answered(job_request(values, job, is_live_by_default=True), ensure)
    status = report_fallback(result, strict, for_job=True)
    if status:
        return status
    for slot in result.slots:
        keep_in_use_with(call, request.settings.cache_dir, slot)
    return run(
        request, result, ContainerOptions().with_switches(values), strict, wrapped_command(call)
    )
