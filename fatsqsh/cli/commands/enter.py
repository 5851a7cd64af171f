"""`fatsqsh enter`"""

from contextlib import ExitStack
from typing import Unpack

import typer

from fatsqsh.cli.parameters import Strict
from fatsqsh.cli.wrapping import WrappingCommand, wrapped_command
from fatsqsh.launch.aside import in_child_process
from fatsqsh.launch.carried import CARRIED, carried_request
from fatsqsh.launch.container_options import read_container_options, split_container_options
from fatsqsh.launch.enter import enter
from fatsqsh.launch.keeper import Started
from fatsqsh.model.options import LaunchOptions
from fatsqsh.model.request import Request
from fatsqsh.support import context
from fatsqsh.support.errors import UsageError
from fatsqsh.support.option import read_options

SETTINGS = {
    "cls": WrappingCommand,
    "options_metavar": "[OPTIONS] [PYXIS OPTIONS] -- CMD...",
    "context_settings": {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
        "help_option_names": ["--help"],
    },
}


def command(call: typer.Context, strict: Strict = False, **options: Unpack[LaunchOptions]) -> int:
    """Run one task of a job step in its node's container.

    It mounts what `lookup` finds, and on a miss installs on the base. It takes
    --container-mounts, -workdir, -env, -name, -mount-home, -remap-root and
    -entrypoint, as pyxis does.

    Example:
      srun -N2 --ntasks-per-node=8 fatsqsh enter -- python3 train.py
    """
    values = read_options(LaunchOptions, options)
    words, unknown = split_container_options(call.args)
    if unknown:
        raise UsageError(f"unknown argument {unknown[0]}; see `fatsqsh enter --help`")
    container = read_container_options(words)

    def request() -> Request:
        from fatsqsh.resolve.request import request_from  # here, since most tasks do not need it

        return carried_request() or request_from(values)

    def start(cleanup: ExitStack) -> Started:
        # Imported here, since all tasks but one have no use for them.
        from fatsqsh.launch.start import start_container
        from fatsqsh.slurm.control import job_has_ended

        return start_container(request(), container, strict, job_has_ended, cleanup)

    key = context.environ().get(f"{CARRIED}KEY")
    identity = [repr(values), key]
    if container.name:  # other steps may spell the same request in other words
        identity = [key or in_child_process(lambda: request().key)]
    enter(identity, container, start, wrapped_command(call))
