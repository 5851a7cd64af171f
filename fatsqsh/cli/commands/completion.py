"""`fatsqsh completion`

Typer's own completion lacks tcsh, and starts Python at each press of the tab key. shtab writes
static scripts from an argparse parser, so the application is mirrored as one.
"""

from argparse import ArgumentParser
from typing import Annotated

import shtab
import typer
from typer.core import TyperOption

from fatsqsh.cli.app import COMMANDS, application
from fatsqsh.support.option import one_of

_SHELLS = ("bash", "zsh", "tcsh", "fish")
_PATHS = {"DIR": shtab.DIRECTORY, "FILE": shtab.FILE, "IMAGE": shtab.FILE, "URL|PATH": shtab.FILE}


def command(shell: Annotated[str, typer.Argument(metavar="|".join(_SHELLS))]) -> int:
    """Print a completion script for bash, zsh, tcsh or fish.

    It completes commands, options and their choices.

    Example:
      eval "$(fatsqsh completion bash)"
      fatsqsh completion zsh > ~/.zsh/completions/_fatsqsh
    """
    print(shtab.complete(_mirror(), one_of(_SHELLS)(shell)))
    return 0


def _mirror() -> ArgumentParser:
    program = ArgumentParser(prog="fatsqsh")
    program.add_argument("--version", action="store_true", help="Print the version.")
    parsers = program.add_subparsers()
    for name, original in application(COMMANDS).commands.items():
        parser = parsers.add_parser(name, help=original.get_short_help_str(80))
        for parameter in original.params:
            if isinstance(parameter, TyperOption):
                _add_option(parser, parameter)
    parsers.choices["completion"].add_argument("shell", choices=_SHELLS)
    return program


def _add_option(parser: ArgumentParser, option: TyperOption) -> None:
    flags = [*option.opts, *option.secondary_opts]
    if option.is_flag:
        parser.add_argument(*flags, action="store_true", help=option.help)
        return
    kind = "store"
    if option.multiple:
        kind = "append"
    action = parser.add_argument(*flags, action=kind, help=option.help)
    metavar = option.metavar or ""
    if metavar in _PATHS:
        action.__dict__["complete"] = _PATHS[metavar]
    elif metavar.islower():  # the choices, as in auto|graft|plain
        action.choices = metavar.split("|")
