"""`fatsqsh run`"""

import os
import shlex
from typing import Annotated, Unpack

import typer

from fatsqsh.bake.ensure import ensure
from fatsqsh.bake.exact import exact_entry
from fatsqsh.bake.read_request import request_from
from fatsqsh.cli.console import set_verbose
from fatsqsh.cli.output import report_fallback
from fatsqsh.cli.parameters import Strict, Verbose, WrappingCommand, wrapped_command
from fatsqsh.container.runtime import Mount
from fatsqsh.core import context
from fatsqsh.core.errors import UsageError
from fatsqsh.core.options import (
    CONTAINER,
    LaunchOptions,
    Option,
    Several,
    Text,
    read_options,
)
from fatsqsh.core.recipe import VARIABLE
from fatsqsh.launch.job import live_mounts, working_directory_of
from fatsqsh.launch.run import run
from fatsqsh.slurm.keepalive import keep_in_use_with

RUN_SETTINGS = {"cls": WrappingCommand, "options_metavar": "[OPTIONS] -- CMD..."}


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
            CONTAINER,
            "NAME[=VALUE]",
            "A variable for CMD, which gets none of yours otherwise; repeats.",
            _parse_variable,
            split=shlex.split,
        ),
    ]
    mount: Annotated[
        Several,
        Option(
            CONTAINER,
            "SOURCE[:TARGET][:ro]",
            "A path of this machine for CMD to see; repeats.",
            _parse_mount,
            split=shlex.split,
        ),
    ]
    chdir: Annotated[
        Text,
        Option(
            CONTAINER,
            "DIR",
            "Where CMD starts, in the checkout or in the image.",
            os.path.realpath,
            has_variable=False,
        ),
    ]


def run_command(
    call: typer.Context,
    strict: Strict = False,
    verbose: Verbose = False,
    **options: Unpack[RunOptions],
) -> int:
    """Build, then run CMD in the image on this machine.

    If the cache fails, it builds for this run alone. The exit status is CMD's.

    Example:
      fatsqsh run --base base.sqsh --tarball app.tar.gz -- pytest /opt/src
    """
    set_verbose(verbose)
    values = read_options(RunOptions, options)
    if values.key:
        request, result = exact_entry(values)
    else:
        request = request_from(values)
        live_mounts(request)  # refuse a checkout that cannot be mounted before building
        result = ensure(request)
    request = request._replace(chdir=values.chdir or "")
    status = report_fallback(result, strict, for_job=True)
    if status:
        return status
    for slot in result.slots:
        keep_in_use_with(call, request.settings.cache_dir, slot)
    variables: dict[str, str] = {}
    for variable in values.env:
        variables |= variable
    start = working_directory_of(request, in_image=values.chdir)
    words = start.command(wrapped_command(call))
    return run(request, result, strict, words, variables, [*start.mounts, *values.mount])
