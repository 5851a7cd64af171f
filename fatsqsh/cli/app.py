"""The typer application: the commands by topic, and how a group of options becomes flags."""

import inspect
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Annotated, get_args

import typer
from typer.core import TyperGroup

from fatsqsh.support.option import Option, flag_of, options_in
from fatsqsh.support.version import __version__

TOPICS = {
    "Get an image": ("build", "lookup", "submit", "key", "install-script"),
    "Run a command in it": ("run", "srun", "enter", "debug"),
    "Look into the cache": ("list", "show", "diff", "explain", "stats"),
    "Look after the cache": ("prune", "rm", "verify", "pin", "unpin", "lease"),
    "Set up": ("doctor", "completion"),
}
COMMANDS = {name: topic for topic, names in TOPICS.items() for name in names}

_VARIABLES = "Most options are also variables: --cache-dir is FATSQSH_CACHE_DIR."


def application(names: Iterable[str]) -> TyperGroup:
    """The program with only these commands. Each one costs the time to import its module."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for name in names:
        module = import_module(f"fatsqsh.cli.commands.{name.replace('-', '_')}")
        # A module may have SETTINGS, which are further keywords for typer.
        settings = getattr(module, "SETTINGS", {})
        register = app.command(name, rich_help_panel=COMMANDS[name], epilog=_VARIABLES, **settings)
        register(_with_flags(module.command))
    return typer.main.get_group(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fatsqsh {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A cache of ready-to-run Enroot images for Slurm clusters.

    `fatsqsh COMMAND --help` has a command's options and an example.
    """


def _with_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Show typer a parameter for each option of the command's `**options: Unpack[Group]`."""
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            (group,) = get_args(parameter.annotation)
            parameters += [_parameter(name, option) for name, option in options_in(group).items()]
        else:
            parameters.append(parameter)
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    return command


def _parameter(name: str, option: Option) -> inspect.Parameter:
    """Typer only collects the text. It is parsed, and the variable read, as for a keyword."""
    flag = flag_of(name)
    kind: object = str | None
    if option.split:
        kind = list[str] | None
    if option.is_switch:
        kind = bool | None
        # The opposite flag is there to overrule the variable.
        if option.has_variable and not name.startswith("no_"):
            flag += "/" + flag_of(f"no_{name}")
    declaration = typer.Option(
        None,
        flag,
        metavar=option.metavar or None,
        help=option.help,
        rich_help_panel=option.topic,
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=declaration, annotation=kind
    )
