"""Get the image, then run the install script and CMD through srun and pyxis.
Options that are not listed here go to srun. Outside an allocation, a CPU-only
job builds the image before any GPU is asked for.

Example:
  fatsqsh srun --gpus=8 -- python3 -m pytest /opt/src/App/tests
"""

import os
import signal
from argparse import ArgumentParser, Namespace

from fatsqsh.cli.answer import tell
from fatsqsh.cli.asking import REQUEST, request_from
from fatsqsh.cli.submit import BUILDER, RESOURCES, builder_from, timeout_from
from fatsqsh.guest.errors import Cause
from fatsqsh.resolve.ensure import ensure
from fatsqsh.slurm.keepalive import keep_in_use
from fatsqsh.slurm.step import check_options, step
from fatsqsh.slurm.submit import submit
from fatsqsh.support import context, process
from fatsqsh.support.errors import Failure

OPERANDS = "[srun options] -- CMD..."
OPTIONS = (
    *REQUEST,
    *(one._replace(name=f"builder-{one.name}", alias=one.name) for one in RESOURCES),
    *BUILDER,
)


def run(arguments: Namespace) -> int:
    check_options(arguments.unknown)
    request = request_from(arguments)
    if not (srun := process.which("srun")):
        raise Failure(Cause.SLURM, "srun is not on PATH; `fatsqsh run` works without Slurm")
    allocated = bool(context.environ().get("SLURM_JOB_ID"))
    if allocated and request.arch == os.uname().machine:
        result = ensure(request)
    else:
        arguments.account = arguments.account or _account_in(arguments.unknown)
        result = submit(request, builder_from(arguments), timeout_from(arguments), for_step=True)
    if status := tell(result, arguments.strict):
        return status
    if result.skip_install and not allocated:
        keep_in_use(request.settings.cache_dir, result.key)
    command, env = step(request, result, arguments.unknown, arguments.command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and so would srun
        signal.signal(number, signal.SIG_DFL)
    return os.execve(srun, command, env)  # from here on, signals and the exit status are srun's own


def _account_in(options: list[str]) -> str | None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-A", "--account", nargs="?")
    account: str | None = parser.parse_known_args(options)[0].account
    return account
