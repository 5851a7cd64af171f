"""`doctor` and `completion`.

Typer's own completion lacks tcsh, and starts Python at each press of the tab key. shtab writes
static scripts from an argparse parser, so the application is mirrored as one.
"""

from argparse import ArgumentParser
from typing import Annotated, Unpack

import shtab
import typer
from typer.core import TyperOption

from fatsqsh.cli.app import COMMANDS, application
from fatsqsh.cli.parameters import Format, TableFormat
from fatsqsh.cli.tables import Row, print_json, print_table
from fatsqsh.core.options import AllOptions, DoctorOptions, one_of
from fatsqsh.core.values import read_options
from fatsqsh.launch.hook import hook_script
from fatsqsh.ops.doctor import diagnose

_SHELLS = ("bash", "zsh", "tcsh", "fish")
_PATHS = {"DIR": shtab.DIRECTORY, "FILE": shtab.FILE, "IMAGE": shtab.FILE, "URL|PATH": shtab.FILE}


def doctor_command(output: TableFormat = Format.TABLE, **options: Unpack[DoctorOptions]) -> int:
    """Check that this node can build images and share the cache.

    It says where each setting came from, and gives each finding's fix. It exits
    with 1 if a build could not work.

    Example:
      srun --partition=cpu fatsqsh doctor --cache-dir /scratch/fat
    """
    diagnosis = diagnose(read_options(AllOptions, options))
    if output is Format.JSON:
        findings = [finding._asdict() for finding in diagnosis.findings]
        settings = [setting._asdict() for setting in diagnosis.settings]
        print_json({"can_build": diagnosis.can_build, "findings": findings, "settings": settings})
        return int(not diagnosis.can_build)

    if diagnosis.settings:
        print_table(("SETTING", "VALUE", "FROM"), diagnosis.settings)
        print()
    rows: list[Row] = []
    for finding in diagnosis.findings:
        rows.append((finding.check, finding.state, finding.detail))
        if finding.fix:
            rows.append(("", "fix", finding.fix))
    print_table(("CHECK", "STATE", "FINDING"), rows)
    if not diagnosis.can_build:
        print("A build could not work on this node.")
        return 1
    print("This node can build.")
    return 0


def hook_command() -> int:
    """Print the Enroot hook that mounts the stubs of --launcher hook.

    It does nothing to an ordinary image.

    Example:
      fatsqsh hook > /etc/enroot/hooks.d/00-fatsqsh.sh
      chmod 755 /etc/enroot/hooks.d/00-fatsqsh.sh
    """
    print(hook_script(), end="")
    return 0


def completion_command(shell: Annotated[str, typer.Argument(metavar="|".join(_SHELLS))]) -> int:
    """Print a completion script for bash, zsh, tcsh or fish.

    It completes commands, options and their choices.

    Example:
      eval "$(fatsqsh completion bash)"
      fatsqsh completion zsh > ~/.zsh/completions/_fatsqsh
    """
    print(shtab.complete(_as_argparse(), one_of(_SHELLS)(shell)))
    return 0


def _as_argparse() -> ArgumentParser:
    program = ArgumentParser(prog="fatsqsh")
    program.add_argument("--version", action="store_true", help="Print the version.")
    parsers = program.add_subparsers()
    for name, original in application(COMMANDS).commands.items():
        parser = parsers.add_parser(name, help=_for_argparse(original.get_short_help_str(80)))
        for parameter in original.params:
            if isinstance(parameter, TyperOption):
                _add_option(parser, parameter)
    parsers.choices["completion"].add_argument("shell", choices=_SHELLS)
    return program


def _add_option(parser: ArgumentParser, option: TyperOption) -> None:
    flags = [*option.opts, *option.secondary_opts]
    if option.is_flag:
        parser.add_argument(*flags, action="store_true", help=_for_argparse(option.help))
        return
    kind = "store"
    if option.multiple:
        kind = "append"
    action = parser.add_argument(*flags, action=kind, help=_for_argparse(option.help))
    metavar = option.metavar or ""
    if metavar in _PATHS:
        action.__dict__["complete"] = _PATHS[metavar]
    elif metavar.islower():  # the choices, as in auto|graft|plain
        action.choices = metavar.split("|")


def _for_argparse(help: str | None) -> str:
    return (help or "").replace("%", "%%")
