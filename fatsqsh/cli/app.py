"""The typer application: the commands by topic, and how a group of options becomes flags."""

import inspect
from collections.abc import Callable, Collection, Iterable
from importlib import import_module
from typing import Annotated, NamedTuple, get_args

import typer
from typer.core import TyperGroup

from fatsqsh.core.options import Option, flag_of, options_in
from fatsqsh.core.version import __version__

HELP_ALL = "--help-all"
_HELP_EPILOG = "Most options are also variables and settings: --cache-dir is FATSQSH_CACHE_DIR."
# What the help of a command that takes a request explains. Its other options are tuning.
_EVERYDAY_OPTIONS = frozenset(
    {
        *("base", "tarball", "source", "live", "package", "recipe", "key", "cache_dir"),
        "dockerfile",
        *("mount", "env", "chdir", "container_writable", "container_remap_root"),
        *("partition", "builder_partition", "no_wait"),
    }
)


class _Topic(NamedTuple):
    title: str  # in the help
    module: str  # defines NAME_command for each command of the topic


_GET = _Topic("Get an image", "get_image")
_RUN = _Topic("Run a command in it", "run")
_INSPECT = _Topic("Look into the cache", "show")
_MAINTAIN = _Topic("Look after the cache", "prune")
COMMANDS = {
    **dict.fromkeys(("build", "lookup", "submit", "import", "key", "install-script"), _GET),
    "run": _RUN,
    **dict.fromkeys(("srun", "shell"), _RUN._replace(module="srun")),
    "enter": _RUN._replace(module="enter"),
    "debug": _RUN._replace(module="debug"),
    "list": _INSPECT._replace(module="list_cache"),
    **dict.fromkeys(("show", "diff"), _INSPECT),
    "explain": _INSPECT._replace(module="explain"),
    "stats": _INSPECT._replace(module="stats"),
    **dict.fromkeys(("prune", "rm"), _MAINTAIN),
    **dict.fromkeys(("verify", "pin", "unpin", "lease"), _MAINTAIN._replace(module="keep")),
    **dict.fromkeys(("doctor", "hook", "completion"), _Topic("Set up", "set_up")),
}


def application(names: Iterable[str], shows_tuning: bool = True) -> TyperGroup:
    """The program with only the commands `names`, since importing each command takes time."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for name in names:
        topic = COMMANDS[name]
        module = import_module(f"fatsqsh.cli.{topic.module}")
        identifier = name.replace("-", "_")
        # A command may have NAME_SETTINGS, which are further keywords for typer.
        settings = getattr(module, f"{identifier.upper()}_SETTINGS", {})
        command = getattr(module, f"{identifier}_command")
        hidden = [] if shows_tuning else _tuning_of(command)
        epilog = _HELP_EPILOG
        if hidden:
            epilog += f"\n\nTuning, which {HELP_ALL} explains: {' '.join(map(flag_of, hidden))}"
        register = app.command(name, rich_help_panel=topic.title, epilog=epilog, **settings)
        register(_with_flags(command, hidden))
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


def options_of(command: Callable[..., int]) -> dict[str, Option]:
    """Those of the command's `**options: Unpack[Group]`."""
    groups = get_args(inspect.get_annotations(command).get("options"))
    return options_in(groups[0]) if groups else {}


def _tuning_of(command: Callable[..., int]) -> list[str]:
    options = options_of(command)
    return [name for name in options if "base" in options and name not in _EVERYDAY_OPTIONS]


def _with_flags(command: Callable[..., int], hidden: Collection[str]) -> Callable[..., int]:
    """Show typer a parameter for each option, in place of `**options`."""
    command.__dict__.pop("__signature__", None)  # of an earlier application
    own = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in own if parameter.kind is not parameter.VAR_KEYWORD]
    for name, option in options_of(command).items():
        parameters.append(_parameter(name, option, is_hidden=name in hidden))
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    return command


def _parameter(name: str, option: Option, is_hidden: bool) -> inspect.Parameter:
    """Typer only collects the text. `read_options` parses it and reads the variable."""
    flag = flag_of(name)
    kind: object = str | None
    if option.split:
        kind = list[str] | None
    if option.is_switch:
        kind = bool | None
        # The opposite flag is there to overrule the variable and the settings.
        if option.has_variable and not name.startswith("no_"):
            flag += "/" + flag_of(f"no_{name}")
    declaration = typer.Option(
        None,
        flag,
        metavar=option.metavar or None,
        help=option.help,
        rich_help_panel=option.topic,
        show_default=False,
        hidden=is_hidden,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=declaration, annotation=kind
    )
