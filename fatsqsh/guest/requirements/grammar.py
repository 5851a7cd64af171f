"""The grammar of pip's requirement files: logical lines, and what each one says."""

from __future__ import annotations

import optparse
import re
import shlex
from enum import Enum
from typing import Iterator, Mapping, NamedTuple, NoReturn

VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_COMMENT_START = re.compile(r"(?:^|\s)#")
_FIRST_OPTION = re.compile(r"(?:^| )-")


class Flag(Enum):
    """What a directive is. The value is its spelling in a file."""

    REQUIREMENT = ""
    EDITABLE = "--editable"
    INCLUDE = "--requirement"
    CONSTRAIN = "--constraint"
    # pip applies the options of one line in the order of these.
    NO_INDEX = "--no-index"
    INDEX_URL = "--index-url"
    EXTRA_INDEX_URL = "--extra-index-url"
    FIND_LINKS = "--find-links"
    TRUSTED_HOST = "--trusted-host"
    PRE = "--pre"
    PREFER_BINARY = "--prefer-binary"
    REQUIRE_HASHES = "--require-hashes"
    USE_FEATURE = "--use-feature"
    NO_BINARY = "--no-binary"
    ONLY_BINARY = "--only-binary"
    # These three belong to the requirement on their line.
    HASH = "--hash"
    CONFIG_SETTINGS = "--config-settings"
    GLOBAL_OPTION = "--global-option"
    # A line that this grammar does not read. A later pip may, so it is passed on as it is.
    UNKNOWN = "?"


_SWITCHES = (Flag.NO_INDEX, Flag.PRE, Flag.PREFER_BINARY, Flag.REQUIRE_HASHES)
_PER_REQUIREMENT = (Flag.HASH, Flag.CONFIG_SETTINGS, Flag.GLOBAL_OPTION)
_ON_ANY_LINE = (Flag.NO_BINARY, Flag.ONLY_BINARY)
_OTHER_SPELLINGS = {
    Flag.EDITABLE: ["-e"],
    Flag.INCLUDE: ["-r"],
    Flag.CONSTRAIN: ["-c"],
    Flag.INDEX_URL: ["-i", "--pypi-url"],
    Flag.FIND_LINKS: ["-f"],
    Flag.CONFIG_SETTINGS: ["-C"],
}


class Directive(NamedTuple):
    """One thing that a line asks for."""

    flag: Flag
    value: str = ""
    options: tuple[Directive, ...] = ()  # of a requirement, such as its hashes

    @property
    def has_hash(self) -> bool:
        return any(option.flag is Flag.HASH for option in self.options)

    def __str__(self) -> str:
        """As a line that pip and uv both read."""
        words = [self.flag.value, shlex.quote(self.value)]
        if self.flag in (Flag.REQUIREMENT, Flag.UNKNOWN):
            words = [self.value]
        elif self.flag in _SWITCHES:
            words = [self.flag.value]
        elif not re.search(r"""[\s'"\\]""", self.value):  # uv takes some quotes for text
            words = [self.flag.value, self.value]
        words += [f"{option.flag.value}={shlex.quote(option.value)}" for option in self.options]
        return " ".join(words)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Like pip, leave a ${NAME} that is unset or empty as it is."""
    return VARIABLE.sub(lambda found: variables.get(found[1]) or found[0], text)


def logical_lines(text: str) -> Iterator[str]:
    """Continued lines are joined, and comments and blank lines dropped."""
    pieces: list[str] = []
    for line in [*text.splitlines(), ""]:
        is_comment = line.lstrip().startswith("#")
        if line.endswith("\\") and not is_comment:
            pieces.append(line.strip("\\"))
            continue
        if not is_comment:
            pieces.append(line)
        logical = _COMMENT_START.split("".join(pieces), maxsplit=1)[0].strip()
        pieces = []
        if logical:
            yield logical


def parse_line(line: str) -> list[Directive]:
    """What pip would act on. Like pip, this passes over options that are out of place."""
    first_option = _FIRST_OPTION.search(line)
    if first_option is None:
        return [Directive(Flag.REQUIREMENT, line)]
    requirement = line[: first_option.start()].strip()
    try:
        options = _parse_options(shlex.split(line[first_option.start() :]))
    except ValueError:
        return [Directive(Flag.UNKNOWN, line)]

    def given(*flags: Flag) -> list[Directive]:
        return [option for option in options if option.flag in flags]

    directives = given(*_ON_ANY_LINE)
    if requirement:
        return [*directives, Directive(Flag.REQUIREMENT, requirement, (*given(*_PER_REQUIREMENT),))]
    if editables := given(Flag.EDITABLE):
        return [*directives, editables[0]._replace(options=(*given(Flag.CONFIG_SETTINGS),))]
    if nested := given(Flag.INCLUDE) or given(Flag.CONSTRAIN):
        return [*directives, nested[0]]
    directives += given(Flag.NO_INDEX)
    directives += given(Flag.INDEX_URL)[-1:]
    directives += given(Flag.EXTRA_INDEX_URL)
    directives += given(Flag.FIND_LINKS)[:1]
    directives += given(
        Flag.TRUSTED_HOST, Flag.PRE, Flag.PREFER_BINARY, Flag.REQUIRE_HASHES, Flag.USE_FEATURE
    )
    return directives


class _Parser(optparse.OptionParser):
    """pip reads these lines with optparse, so abbreviations and `-rfile` mean the same here."""

    def error(self, msg: str) -> NoReturn:
        raise ValueError(msg)


def _parse_options(words: list[str]) -> list[Directive]:
    found = []

    def collect(_: object, __: str, value: str | None, ___: object, flag: Flag) -> None:
        found.append(Directive(flag, value or ""))

    parser = _Parser(add_help_option=False)
    for flag in Flag:
        if flag.value.startswith("--"):
            parser.add_option(
                flag.value,
                *_OTHER_SPELLINGS.get(flag, []),
                action="callback",
                callback=collect,
                callback_args=(flag,),
                type=None if flag in _SWITCHES else "string",
            )
    _, stray_words = parser.parse_args(words)
    if stray_words:
        # pip drops them, so `-r my file.txt` reads the file `my`. Let pip say so itself.
        raise ValueError("words that belong to no option")
    return found
