"""How an option gets its value: from a flag or a keyword, else from its variable.

A group of options is a TypedDict whose fields are `Annotated[type, Option(...)]`. That one
declaration gives the API its typed keywords, and the command line its flags and its help.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

from fatsqsh.support import context
from fatsqsh.support.errors import UsageError

Choice = TypeVar("Choice", bound=str)
Record = TypeVar("Record", bound=NamedTuple)

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


class Option(NamedTuple):
    topic: str  # the heading under which the help lists it
    metavar: str  # what the help calls its value; empty for a switch
    help: str
    parse: Callable[[str], object] = str
    # What a bare number stands for, such as "s". None where the API takes no number.
    unit: str | None = None
    # Only for an option that repeats: how its variable holds several values.
    split: Callable[[str], list[str]] | None = None
    has_variable: bool = True
    # The option whose variable this one reads, and under whose name its value is found.
    stands_for: str = ""

    @property
    def is_switch(self) -> bool:
        return not self.metavar


class Values(SimpleNamespace):
    """The parsed options of one call. One that is unset is None, False or an empty list."""

    def laid_over(self, defaults: Record) -> Record:
        """`defaults`, with each field replaced by the option of its name, where that is set."""
        record = defaults
        for name, value in vars(self).items():
            if name in record._fields and value not in (None, []):
                record = record._replace(**{name: value})
        return record


def options_in(group: type) -> dict[str, Option]:
    return {name: field.__metadata__[0] for name, field in group.__annotations__.items()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_options(group: type, given: Mapping[str, object]) -> Values:
    """Parse what was `given`, and take from the variables whatever is absent or None."""
    options = options_in(group)
    for name in given:
        if name not in options:
            raise UsageError(f"unknown option {name!r}; the choices are: {', '.join(options)}")
    values = Values()
    for name, option in options.items():
        setattr(values, option.stands_for or name, _read(name, option, given.get(name)))
    return values


def one_of(choices: Iterable[Choice]) -> Callable[[str], Choice]:
    """A parser that takes the text of a choice, and returns the choice."""
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> Choice:
        if text not in by_text:
            raise UsageError(f"{text!r} is not one of {', '.join(by_text)}")
        return by_text[text]

    return parse


def _read(name: str, option: Option, given: object) -> object:
    source = flag_of(name)
    variable = f"FATSQSH_{(option.stands_for or name).upper()}"
    text = context.environ().get(variable)
    try:
        if given is None and option.has_variable and text:
            source = variable
            given = text
            if option.split:
                given = option.split(text)
        return _parse(option, given)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{source}: {error}") from None


def _parse(option: Option, given: object) -> object:
    if option.is_switch:
        if given and isinstance(given, str):
            return one_of(_YES + _NO)(given.lower()) in _YES
        return bool(given)
    if option.split:
        if not isinstance(given, list | tuple):
            given = [given]
        texts = [_as_text(option, item) for item in given]
        return [option.parse(text) for text in texts if text]
    text = _as_text(option, given)
    if not text:
        return None
    return option.parse(text)


def _as_text(option: Option, given: object) -> str:
    """Spell a keyword's value as its flag would be, so that both pass the same checks."""
    if given is None:
        return ""
    if isinstance(given, str | os.PathLike):
        text = os.fsdecode(given)
        if "\0" in text:
            raise UsageError("it holds a NUL character")
        return text
    if option.unit is not None and type(given) is int:
        return f"{given}{option.unit}"
    if option.unit is not None and type(given) is float:
        return f"{given:f}{option.unit}"
    raise UsageError(f"its value cannot be of type {type(given).__name__}")
