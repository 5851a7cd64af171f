"""Parameters and helpers that several commands share. The API's options are in core/options.py."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fatsqsh.bake.read_request import settings_from
from fatsqsh.cache.directory import Cache
from fatsqsh.cli.console import say
from fatsqsh.core.errors import UsageError
from fatsqsh.core.options import CacheOptions, flag_of, one_of, options_in
from fatsqsh.core.values import read_options

Key = Annotated[str, typer.Argument(metavar="KEY", help="A unique prefix is enough.")]
Keys = Annotated[
    list[str],
    typer.Argument(metavar="KEY...", help="A unique prefix is enough; or an import's name."),
]

_WRAPPED_COMMAND_KEY = "fatsqsh.command"


class Format(StrEnum):
    SH = "sh"
    ENV = "env"
    JSON = "json"
    TABLE = "table"
    PROMETHEUS = "prometheus"
    REQUIREMENTS = "requirements"


def format_option(default: Format, *others: Format) -> Any:
    choices = (default, *others)

    def parse(text: str) -> Format:
        try:
            return one_of(choices)(text or default)
        except UsageError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option("--format", parser=parse, metavar="|".join(choices), help="The output.")


def switch(name: str, help: str) -> Any:
    """A flag with its opposite and its variable."""
    flags = f"{flag_of(name)}/{flag_of(f'no_{name}')}"
    return typer.Option(flags, envvar=f"FATSQSH_{name.upper()}", help=help, show_default=False)


AnswerFormat = Annotated[Format, format_option(Format.SH, Format.ENV, Format.JSON)]
TableFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON)]
Strict = Annotated[bool, switch("strict", "Exit with 1 on a miss or a fallback.")]
Verbose = Annotated[bool, switch("verbose", "Show every step, and what the installer prints.")]


class WrappingCommand(TyperCommand):
    """Keeps the words after `--` apart. Typer would mix them with the options meant for srun."""

    needs_command = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = len(args)
        if "--" in args:
            end = args.index("--")
        ctx.meta[_WRAPPED_COMMAND_KEY] = args[end + 1 :]
        # -h is not declared, because typer would then find it inside srun's own -pshared.
        ours = [{"-h": "--help"}.get(word, word) for word in args[:end]]
        left_over = super().parse_args(ctx, ours)
        if self.needs_command and not ctx.meta[_WRAPPED_COMMAND_KEY]:
            ctx.fail("no command given; put it after --")
        return left_over

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """In 80 columns, typer would cut both a --container-* switch and its opposite short."""
        for parameter in self.params:
            if parameter.opts[0].startswith("--container-"):
                parameter.secondary_opts = []
        super().format_help(ctx, formatter)


class MayWrapCommand(WrappingCommand):
    needs_command = False


def wrapped_command(call: typer.Context) -> list[str]:
    words: list[str] = call.meta[_WRAPPED_COMMAND_KEY]
    return words


def open_cache(options: Mapping[str, object]) -> Cache:
    """For commands that have no fallback: raises a failure if the cache's file system hangs."""
    given = {name: options.get(name) for name in options_in(CacheOptions)}
    settings = settings_from(read_options(CacheOptions, given))
    cache = Cache(settings.cache_dir, settings.cache_timeout)
    if not cache.exists():
        advice = "if you expected one, check --cache-dir"
        say(f"fatsqsh: there is no cache at {cache.directory} yet; {advice}")
    return cache
