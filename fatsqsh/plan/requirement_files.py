"""Reads requirements files into one flat list, as pip does."""

from __future__ import annotations

import optparse
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import decode_text
from fatsqsh.guest.requirements import SWITCHES, VARIABLE, Directive, Flag, RequirementLine

_COMMENT_START = re.compile(r"(?:^|\s)#")
_FIRST_OPTION = re.compile(r"(?:^| )-")
MAX_NESTING = 50
MAX_LINE_LENGTH = 100_000
MAX_LINES = 100_000
MAX_FILE_SIZE = 16 << 20
_NESTED_URL = re.compile(r"(https?|file):", re.IGNORECASE)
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
    """The directives that pip would act on. Like pip, this ignores misplaced options."""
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
                type=None if flag in SWITCHES else "string",
            )
    _, stray_words = parser.parse_args(words)
    if stray_words:
        # pip drops stray words, so `-r my file.txt` reads `my`. Leave the error message to pip.
        raise ValueError("words that belong to no option")
    return found


class RequirementsReader:
    """Inlines -r and -c files. One that is not in the source stays in the list as a directive."""

    def __init__(self, tree: Path) -> None:
        self.files: list[str] = []  # every file read so far, from the top of the source
        self._tree = tree
        self._open_files: list[str] = []
        self._line_count = 0

    def read_file(self, path: Path, is_constraint: bool = False) -> list[RequirementLine]:
        real = os.path.realpath(path)
        if real in self._open_files:
            raise _refusal(f"{path.name} includes itself through -r or -c; remove that line")
        if len(self._open_files) >= MAX_NESTING:
            raise _refusal(f"{path.name} is nested more than {MAX_NESTING} deep through -r or -c")
        if path.stat().st_size > MAX_FILE_SIZE:
            raise _refusal(f"{path.name} is larger than {MAX_FILE_SIZE >> 20} MiB")
        self._open_files.append(real)
        text = decode_text(path.read_bytes(), "replace")
        self.files.append(os.path.relpath(path, self._tree))
        entries = self._read(text, self.files[-1], is_constraint)
        self._open_files.pop()
        return entries

    def read_lines(
        self, lines: Iterable[str], is_constraint: bool = False
    ) -> list[RequirementLine]:
        """Lines of a recipe. Their paths start at the top of the source."""
        return self._read("\n".join(lines), "", is_constraint)

    def _read(self, text: str, file: str, is_constraint: bool) -> list[RequirementLine]:
        entries = []
        directory = self._tree / os.path.dirname(file)
        for line in logical_lines(text):
            self._count(line, file or "packages")
            for directive in parse_line(line):
                if nested := self._nested_file(directive, directory):
                    entries += self.read_file(nested, directive.flag is Flag.CONSTRAIN)
                elif directive.flag is Flag.REQUIREMENT:
                    entries.append(RequirementLine(directive, file, is_constraint))
                else:  # an option applies to the whole call, whichever kind of file holds it
                    entries.append(RequirementLine(directive, file))
        return entries

    def _count(self, line: str, name: str) -> None:
        self._line_count += 1
        if len(line) > MAX_LINE_LENGTH:
            raise _refusal(f"{name} has a line of more than {MAX_LINE_LENGTH} characters")
        if self._line_count > MAX_LINES:
            raise _refusal(f"{name} takes the requirements past {MAX_LINES} lines")

    def _nested_file(self, directive: Directive, directory: Path) -> Path | None:
        if directive.flag not in (Flag.INCLUDE, Flag.CONSTRAIN):
            return None
        if _NESTED_URL.match(directive.value) or VARIABLE.search(directive.value):
            return None
        path = directory / directive.value
        if is_inside(path, self._tree) and os.path.isfile(path):
            return path
        return None


def is_inside(path: Path, tree: Path) -> bool:
    """Whether `path` is in `tree` once its links are followed."""
    if "\0" in str(path):
        return False
    top = os.path.realpath(tree)
    return os.path.commonpath([os.path.realpath(path), top]) == top


def _refusal(message: str) -> InstallError:
    return InstallError(Cause.RECIPE, message)
