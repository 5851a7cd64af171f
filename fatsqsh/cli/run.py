"""Build, then run the install script and CMD in a container on this machine.
Exits with CMD's status.

Example:
  fatsqsh run --base base.sqsh --tarball app.tar.gz -- python3 -m pytest /opt/src
"""

import os
import shlex
from argparse import Namespace

from fatsqsh.cli.answer import tell
from fatsqsh.cli.asking import REQUEST, request_from
from fatsqsh.cli.options import Option
from fatsqsh.launch import run as local
from fatsqsh.model.recipe import VARIABLE
from fatsqsh.resolve.ensure import ensure
from fatsqsh.runtime.protocol import Mount
from fatsqsh.support import context
from fatsqsh.support.errors import UsageError


def _variable(text: str) -> dict[str, str]:
    name, has_value, value = text.partition("=")
    if not VARIABLE.fullmatch(name):
        raise UsageError(f"{name!r} is not a variable's name")
    return (
        {name: value}
        if has_value
        else {name: context.environ()[name]}
        if name in context.environ()
        else {}
    )


def _mount(text: str) -> Mount:
    source, _, target = text.removesuffix(":ro").partition(":")
    if not os.path.exists(source) or (target and not target.startswith("/")):
        raise UsageError(f"{text!r} needs a source that exists and an absolute target")
    return Mount(
        os.path.realpath(source),
        target or os.path.abspath(source),
        writable=not text.endswith(":ro"),
    )


OPERANDS = "-- CMD..."
OPTIONS = (
    *REQUEST,
    Option("env", "NAME[=VALUE]", "a variable for CMD; repeats", _variable, split=shlex.split),
    Option(
        "mount",
        "SOURCE[:TARGET][:ro]",
        "a path of the host for CMD; repeats",
        _mount,
        split=shlex.split,
    ),
)


def run(arguments: Namespace) -> int:
    request = request_from(arguments)
    result = ensure(request)
    variables = {name: value for given in arguments.env for name, value in given.items()}
    return tell(result, arguments.strict) or local.run(
        request, result, arguments.command, variables, arguments.mount
    )
