"""Reads requirement files, and the files that they name, into one flat list."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, NamedTuple

from fatsqsh.guest.common import decode_text
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.requirements.grammar import VARIABLE, Directive, Flag, logical_lines, parse_line
from fatsqsh.guest.requirements.targets import Kind, Target, parse_editable, parse_target

MAX_DEPTH = 50
MAX_LINE_LENGTH = 100_000
MAX_LINES = 100_000
MAX_FILE_SIZE = 16 << 20

_URL = re.compile(r"(https?|file):", re.IGNORECASE)


class Entry(NamedTuple):
    """A directive, and where it stood."""

    directive: Directive
    file: str = ""  # from the top of the source. Empty for a line of the recipe
    is_constraint: bool = False

    @property
    def target(self) -> Target | None:
        """None for an option."""
        if self.directive.flag is Flag.REQUIREMENT:
            return parse_target(self.directive.value)
        if self.directive.flag is Flag.EDITABLE:
            return parse_editable(self.directive.value)
        return None

    @property
    def local_path(self) -> str | None:
        target = self.target
        if target and target.kind is Kind.PATH:
            return target.location
        return None


class Reader:
    """A nested file that is not in the source stays in the list as its -r or -c directive."""

    def __init__(self, tree: Path) -> None:
        self._tree = tree
        self._open_files: list[str] = []
        self._line_count = 0

    def read_file(self, path: Path, is_constraint: bool = False) -> list[Entry]:
        real = os.path.realpath(path)
        if real in self._open_files:
            raise _refusal(f"{path.name} includes itself through -r or -c; remove that line")
        if len(self._open_files) >= MAX_DEPTH:
            raise _refusal(f"{path.name} is nested more than {MAX_DEPTH} deep through -r or -c")
        if path.stat().st_size > MAX_FILE_SIZE:
            raise _refusal(f"{path.name} is larger than {MAX_FILE_SIZE >> 20} MiB")
        self._open_files.append(real)
        text = decode_text(path.read_bytes(), "replace")
        entries = self._read(text, os.path.relpath(path, self._tree), is_constraint)
        self._open_files.pop()
        return entries

    def read_lines(self, lines: Iterable[str], is_constraint: bool = False) -> list[Entry]:
        """Lines of a recipe. Their paths start at the top of the source."""
        return self._read("\n".join(lines), "", is_constraint)

    def _read(self, text: str, file: str, is_constraint: bool) -> list[Entry]:
        entries = []
        directory = self._tree / os.path.dirname(file)
        for line in logical_lines(text):
            self._count(line, file or "packages")
            for directive in parse_line(line):
                if nested := self._nested_file(directive, directory):
                    entries += self.read_file(nested, directive.flag is Flag.CONSTRAIN)
                elif directive.flag is Flag.REQUIREMENT:
                    entries.append(Entry(directive, file, is_constraint))
                else:  # an option applies to the whole call, whichever kind of file holds it
                    entries.append(Entry(directive, file))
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
        if _URL.match(directive.value) or VARIABLE.search(directive.value):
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
