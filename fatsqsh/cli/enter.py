"""`fatsqsh enter`, which runs one task of a job step in its node's container."""

from contextlib import ExitStack
from typing import Annotated, NoReturn, Unpack

import typer

from fatsqsh.cli.parameters import Strict, WrappingCommand, wrapped_command
from fatsqsh.core import context
from fatsqsh.core.errors import UsageError
from fatsqsh.core.options import LaunchOptions
from fatsqsh.core.values import Values, read_flags_and_variables, read_options
from fatsqsh.launch.carried import CARRIED, LINK_VARIABLE, carried_call
from fatsqsh.launch.container_options import (
    options_in,
    own_options_file,
    read_container_options,
    split_container_options,
    stay_yourself_under_pmix,
)
from fatsqsh.launch.enter import enter, join_running_container
from fatsqsh.launch.owner import Started

ENTER_SETTINGS = {
    "cls": WrappingCommand,
    "options_metavar": "[OPTIONS] [PYXIS OPTIONS] -- CMD...",
    "context_settings": {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
        "help_option_names": ["--help"],
    },
}


def enter_command(
    call: typer.Context,
    strict: Strict = False,
    join: Annotated[bool, typer.Option("--join", help="Join the job's running container.")] = False,
    **options: Unpack[LaunchOptions],
) -> NoReturn:
    """Run one task of a job step in its node's container.

    It mounts what one `lookup` finds for the whole step, and on a miss builds
    on each node. It also takes --container-mounts, -workdir, -env, -name and
    -entrypoint, as pyxis does.

    Example:
      srun -N2 --ntasks-per-node=8 fatsqsh enter -- python3 train.py
    """
    if join:
        join_running_container(wrapped_command(call))
    given = read_flags_and_variables(LaunchOptions, options)
    if link := context.environ().get(LINK_VARIABLE):
        _build_for_pyxis(given, link)
    words, unknown = split_container_options(call.args)
    if unknown:
        raise UsageError(f"unknown argument {unknown[0]}; see `fatsqsh enter --help`")
    if own_options := own_options_file():
        words += options_in(own_options)

    def start(cleanup: ExitStack) -> Started:
        # Imported here because only the container's owner needs them, not every task.
        from fatsqsh.launch.node_container import answer_on_node, start_container
        from fatsqsh.slurm.control import job_has_ended

        if own_options:
            cleanup.callback(own_options.unlink, missing_ok=True)
        values = read_options(LaunchOptions, options)
        stay_yourself_under_pmix(values, lambda: "PMIX_RANK" in context.environ())
        container = read_container_options(words, values)
        request, answer = answer_on_node(values, container)
        return start_container(request, answer, container, strict, job_has_ended, cleanup)

    identity = [repr(given), context.environ().get(f"{CARRIED}KEY")]
    enter(identity, read_container_options(words), start, wrapped_command(call))


def _build_for_pyxis(values: Values, link: str) -> NoReturn:
    from fatsqsh.slurm.node_images import build_and_keep  # no ordinary task needs it

    carried = carried_call(values)
    assert carried
    build_and_keep(carried[0], link)
    raise typer.Exit
