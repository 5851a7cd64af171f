"""`srun` and `shell`."""

import os
import signal
from typing import Unpack

import typer

from fatsqsh.bake.ensure import ensure
from fatsqsh.cli.console import say
from fatsqsh.cli.output import report_fallback
from fatsqsh.cli.parameters import MayWrapCommand, Strict, WrappingCommand, wrapped_command
from fatsqsh.core import context, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.job_setup import JobSetup
from fatsqsh.core.options import SrunOptions
from fatsqsh.core.request import Answer, Launcher, Request
from fatsqsh.core.values import Values, read_options
from fatsqsh.export.stubs import with_stub
from fatsqsh.launch.container_options import for_pyxis_alone, split_container_options
from fatsqsh.launch.job_record import JobRecord, revision_for_job
from fatsqsh.launch.job_request import answered, exact_job, job_request, job_setup
from fatsqsh.slurm.builder_job import builder_from, timeout_from
from fatsqsh.slurm.control import value_in
from fatsqsh.slurm.keepalive import keep_in_use
from fatsqsh.slurm.node_images import build_on_each_node
from fatsqsh.slurm.srun import (
    SrunLine,
    check_options,
    choose_launcher,
    container_words,
    enter_line,
    join_line,
    pyxis_line,
    with_job_record,
    with_switches,
)
from fatsqsh.slurm.submit import build_in_allocation, is_off_the_nodes, submit

SRUN_SETTINGS = {
    "cls": WrappingCommand,
    "options_metavar": "[OPTIONS] [SRUN OPTIONS] -- CMD...",
    "context_settings": {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
        "help_option_names": ["--help"],
    },
}

SHELL_SETTINGS = {
    **SRUN_SETTINGS,
    "cls": MayWrapCommand,
    "options_metavar": "[OPTIONS] [SRUN OPTIONS]",
}
_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]


def srun_command(
    call: typer.Context, strict: Strict = False, **options: Unpack[SrunOptions]
) -> int:
    """Build, then run CMD in the image as a Slurm job step.

    Options that are not listed here go to srun. Outside an allocation, a
    CPU-only job builds the image before any GPU is asked for. CMD runs as you,
    on a read-only image, and sees your home and this directory.

    Example:
      fatsqsh srun --gpus=8 -- python3 train.py
      fatsqsh srun --base base.sqsh --package einops -- python3 train.py
    """
    values = read_options(SrunOptions, options)
    return _become_srun(values, strict, call.args, wrapped_command(call))


def shell_command(
    call: typer.Context, strict: Strict = False, **options: Unpack[SrunOptions]
) -> int:
    """Open a shell in the image, as `srun --pty` would.

    With --jobid it joins the container that runs in that job, and needs no
    other option.

    Example:
      fatsqsh shell --gpus=1
      fatsqsh shell --jobid 4711
    """
    values = read_options(SrunOptions, options)
    srun_options = list(call.args)
    if os.isatty(0):
        srun_options.append("--pty")
    command = wrapped_command(call) or _SHELL
    if job := value_in(srun_options, "--jobid"):
        program = builder_from(values).builder_command
        return _execute(join_line(job, srun_options, program), command)
    return _become_srun(values, strict, srun_options, command)


def _become_srun(values: Values, strict: bool, srun_options: list[str], command: list[str]) -> int:
    check_options(srun_options)
    pyxis_flag = for_pyxis_alone(split_container_options(srun_options)[0])
    launcher = choose_launcher(values, pyxis_flag)
    srun_options = with_switches(srun_options, values)
    job = _job_setup(values, srun_options)
    if values.key:
        request, result = exact_job(values, job)
        strict = True
    else:
        # pyxis cannot stack layers.
        values.layered = launcher is not Launcher.PYXIS and values.layered is not False
        request = job_request(values, job, is_live_by_default=True)
        if launcher is Launcher.ENROOT:
            container_words(srun_options)  # refuse what the launcher would refuse before building
        _find_srun()
        request, result = answered(request, lambda one: _get_image(one, values, srun_options))
    if status := report_fallback(result, strict, for_job=True):
        return status
    if launcher is Launcher.HOOK:
        result = with_stub(request, result)
    say(f"fatsqsh: key {request.key} ({result.status})")
    request = request._replace(revision=revision_for_job(request))
    if not context.environ().get("SLURM_JOB_ID"):
        for slot in result.slots:
            keep_in_use(request.settings.cache_dir, slot)
    program = builder_from(values).builder_command
    if launcher is Launcher.ENROOT or not (result.skip_install or pyxis_flag):
        return _execute(enter_line(request, result, strict, srun_options, program), command)
    if pyxis_flag and not result.skip_install:
        if request.exact:
            problem = f"{request.key} is a layered entry, and {pyxis_flag} needs one image"
            raise Failure(Cause.MISSING, f"{problem}; use --launcher hook")
        result = result._replace(stand_in=build_on_each_node(request, result, pyxis_flag, program))
    return _execute(_line_for_pyxis(request, result, launcher, srun_options), command)


def _job_setup(values: Values, srun_options: list[str]) -> JobSetup:
    chdir = value_in(srun_options, "--chdir", "-D")
    workdir = value_in(srun_options, "--container-workdir")
    has_workdir = bool(workdir or context.environ().get("PYXIS_CONTAINER_WORKDIR"))
    return job_setup(values, chdir and os.path.realpath(chdir), has_workdir)


def _line_for_pyxis(
    request: Request, result: Answer, launcher: Launcher, srun_options: list[str]
) -> SrunLine:
    line = pyxis_line(request, result, srun_options)
    if launcher is Launcher.HOOK:
        if request.settings.unpack or value_in(srun_options, "--container-save"):
            line.variables["FATSQSH_UNPACK"] = "1"
        if not request.settings.read_ahead:
            line.variables["FATSQSH_READ_AHEAD"] = "0"
    record = JobRecord.of(request, result)
    if not context.environ().get("SLURM_JOB_ID"):
        return with_job_record(line, record)
    if request.checkout:
        record.write()
    return line


def _execute(line: SrunLine, command: list[str]) -> int:
    """From here on, the signals and the exit status are srun's own."""
    context.listener().close()
    # Python ignores these signals, and srun would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    words = ["srun", *line.options, *line.command, *command]
    return os.execve(_find_srun(), words, line.environment())


def _find_srun() -> str:
    srun = process.which("srun")
    if not srun:
        raise Failure(Cause.SLURM, "srun is not on PATH; `fatsqsh run` works without Slurm")
    return srun


def _get_image(request: Request, values: Values, srun_options: list[str]) -> Answer:
    """Get the image, making sure that any build runs on a compute node."""
    job = context.environ().get("SLURM_JOB_ID")
    if job and is_off_the_nodes():
        return build_in_allocation(request, job, builder_from(values).builder_command)
    if job and request.arch == os.uname().machine:
        return ensure(request)
    values.account = values.account or value_in(srun_options, "--account", "-A")
    return submit(request, builder_from(values), timeout_from(values), for_step=True)
