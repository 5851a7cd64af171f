"""The parameters that several commands have, and the API does not."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from fatsqsh.support.errors import UsageError
from fatsqsh.support.option import flag_of, one_of


class Format(StrEnum):
    SH = "sh"
    ENV = "env"
    JSON = "json"
    TABLE = "table"
    PROMETHEUS = "prometheus"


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
Key = Annotated[str, typer.Argument(metavar="KEY", help="A unique prefix is enough.")]
Keys = Annotated[list[str], typer.Argument(metavar="KEY...", help="A unique prefix is enough.")]
