"""`fatsqsh run`"""

import os
import shlex
from typing import Annotated, Unpack

import typer

from fatsqsh.cli.console import set_verbose
from fatsqsh.cli.output import report_fallback
from fatsqsh.cli.parameters import Strict, Verbose
from fatsqsh.cli.wrapping import WrappingCommand, wrapped_command
from fatsqsh.launch.directory import start_of
from fatsqsh.launch.run import run
from fatsqsh.model.options import CONTAINER, LaunchOptions, Several
from fatsqsh.model.recipe_values import VARIABLE
from fatsqsh.resolve.ensure import ensure
from fatsqsh.resolve.request import request_from
from fatsqsh.runtime.protocol import Mount
from fatsqsh.slurm.keepalive import keep_in_use_with
from fatsqsh.support import context
from fatsqsh.support.errors import UsageError
from fatsqsh.support.option import Option, read_options

SETTINGS = {"cls": WrappingCommand, "options_metavar": "[OPTIONS] -- CMD..."}


def _parse_variable(text: str) -> dict[str, str]:
    name, has_value, value = text.partition("=")
    if not VARIABLE.fullmatch(name):
        raise UsageError(f"{name!r} is not a variable's name")
    if has_value:
        return {name: value}
    if name in context.environ():
        return {name: context.environ()[name]}
    return {}


def _parse_mount(text: str) -> Mount:
    source, _, target = text.removesuffix(":ro").partition(":")
    target = target or os.path.abspath(source)
    if not os.path.exists(source) or not target.startswith("/"):
        raise UsageError(f"{text!r} needs a source that exists and an absolute target")
    return Mount(os.path.realpath(source), target, writable=not text.endswith(":ro"))


class RunOptions(LaunchOptions, total=False):
    env: Annotated[
        Several,
        Option(
            CONTAINER, "NAME[=VALUE]", "A variable; repeats.", _parse_variable, split=shlex.split
        ),
    ]
    mount: Annotated[
        Several,
        Option(
            CONTAINER, "SOURCE[:TARGET][:ro]", "A path; repeats.", _parse_mount, split=shlex.split
        ),
    ]


def command(
    call: typer.Context,
    strict: Strict = False,
    verbose: Verbose = False,
    **options: Unpack[RunOptions],
) -> int:
    """Build, then run CMD in the image on this machine.

    The install script runs first. The exit status is CMD's.

    Example:
      fatsqsh run --base base.sqsh --tarball app.tar.gz -- pytest /opt/src
    """
    set_verbose(verbose)
    values = read_options(RunOptions, options)
    request = request_from(values)
    result = ensure(request)
    status = report_fallback(result, strict)
    if status:
        return status
    for slot in result.slots:
        keep_in_use_with(call, request.settings.cache_dir, slot)
    variables: dict[str, str] = {}
    for variable in values.env:
        variables |= variable
    start = start_of(request)
    words = start.command(wrapped_command(call))
    return run(request, result, words, variables, [*start.mounts, *values.mount])
