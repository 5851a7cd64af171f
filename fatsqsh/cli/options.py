"""Options, each of which is also a variable. A flag beats a variable, and an empty value counts as unset."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from fatsqsh.support import context
from fatsqsh.support.errors import UsageError


class Option(NamedTuple):
    name: str
    value: str  # what --help calls its value; empty for a switch
    help: str
    parse: Callable[[str], Any] = str
    split: Callable[[str], list[str]] | None = (
        None  # for an option that repeats: how its variable holds a list
    )
    has_variable: bool = True
    alias: str = ""  # the name of its variable and attribute, where that is not `name`

    @property
    def attribute(self) -> str:
        return (self.alias or self.name).replace("-", "_")

    @property
    def variable(self) -> str:
        return f"FATSQSH_{self.attribute.upper()}"


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise UsageError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def output_format(*choices: str) -> Option:
    return Option(
        "format", "|".join(choices), f"default: {choices[0]}", one_of(*choices), has_variable=False
    )


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(
            **settings, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def add_options(self, options: Iterable[Option]) -> None:
        for option in options:
            flag, text = f"--{option.name}", option.help.replace("%", "%%")
            if option.value:
                action = "append" if option.split else "store"
                self.add_argument(
                    flag, dest=option.attribute, metavar=option.value, help=text, action=action
                )
            elif option.has_variable and not option.name.startswith("no-"):
                self.add_argument(
                    flag, dest=option.attribute, help=text, action=argparse.BooleanOptionalAction
                )
            else:
                self.add_argument(
                    flag, dest=option.attribute, help=text, action="store_true", default=None
                )


def resolve(arguments: argparse.Namespace, options: Iterable[Option]) -> None:
    """Fill in from variables, and turn text into values. What is unset stays None, or becomes False or []."""
    for option in options:
        given, source = getattr(arguments, option.attribute), f"--{option.name}"
        try:
            if (
                given is None
                and option.has_variable
                and (text := context.environ().get(option.variable))
            ):
                source = option.variable
                given = (
                    option.split(text) if option.split else text if option.value else _switch(text)
                )
            if option.split:
                value: Any = [option.parse(item) for item in given or [] if item]
            else:
                value = (option.parse(given) if given else None) if option.value else bool(given)
        except (UsageError, ValueError) as error:
            raise UsageError(f"{source}: {error}") from None
        setattr(arguments, option.attribute, value)


def _switch(text: str) -> bool:
    return one_of("1", "true", "yes", "on", "0", "false", "no", "off")(text.lower()) in (
        "1",
        "true",
        "yes",
        "on",
    )
