"""Reads requirements files into one flat list as pip does, and writes such lists back out."""

from __future__ import annotations

import optparse
import os
import re
import shlex
from enum import Enum
from pathlib import Path
from typing import Iterable, Iterator, Mapping, NamedTuple, NoReturn
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fatsqsh.portable.constants import decode_text
from fatsqsh.portable.errors import Cause, InstallError

VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_COMMENT_START = re.compile(r"(?:^|\s)#")
_FIRST_OPTION = re.compile(r"(?:^| )-")

_REMOTE = re.compile(r"(https?|ftp|(git|hg|svn|bzr)(\+\w+)?):", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(//(localhost)?(?=/))?", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|tar\.(gz|bz2|xz|lz|lzma)|tgz|tbz|txz|tlz)$", re.IGNORECASE)
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\[\]]*)\])?\s*")
_EXTRAS = re.compile(r"\[([^\[\]]*)\]$")

MAX_NESTING = 50
MAX_LINE_LENGTH = 100_000
MAX_LINES = 100_000
MAX_FILE_SIZE = 16 << 20

_NESTED_URL = re.compile(r"(https?|file):", re.IGNORECASE)

_URL = re.compile(r"[A-Za-z][\w+.-]*:")


class Flag(Enum):
    """What a directive is. The value is its spelling in a file."""

    REQUIREMENT = ""
    EDITABLE = "--editable"
    INCLUDE = "--requirement"
    CONSTRAIN = "--constraint"
    # pip applies the options of one line in the order below.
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
    # A line that this parser cannot read. A newer pip might, so the line is passed on unchanged.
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
        elif not re.search(r"""[\s'"\\]""", self.value):  # uv reads some quotes literally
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
                type=None if flag in _SWITCHES else "string",
            )
    _, stray_words = parser.parse_args(words)
    if stray_words:
        # pip drops stray words, so `-r my file.txt` reads `my`. Leave the error message to pip.
        raise ValueError("words that belong to no option")
    return found


class TargetKind(Enum):
    NAME = "name"
    URL = "url"
    PATH = "path"
    UNKNOWN = "unknown"


class Target(NamedTuple):
    kind: TargetKind
    name: str = ""  # normalised; empty where the line does not give it
    extras: tuple[str, ...] = ()
    location: str = ""  # the URL or the path
    marker: str = ""


def is_remote(location: str) -> bool:
    return bool(_REMOTE.match(location))


def parse_target(text: str) -> Target:
    # A URL may contain a semicolon, so after a URL the marker's semicolon needs a space beside it.
    separator = r"\s;|;\s" if "://" in text else ";"
    head, *rest = re.split(separator, text, maxsplit=1)
    head = head.strip()
    marker = "".join(rest).strip()
    named = _NAME.match(head)
    if named and head[named.end() :].startswith("@"):
        target = _located(head[named.end() + 1 :].strip())
        return target._replace(
            name=canonicalize_name(named[1]), extras=_extras(named[2]), marker=marker
        )
    extras = _EXTRAS.search(head)
    bare = head[: extras.start()] if extras else head
    if is_remote(head):
        return Target(TargetKind.URL, location=head, marker=marker)
    if "/" in bare or bare.startswith((".", "file:")) or _ARCHIVE.search(bare):
        return _located(bare)._replace(extras=_extras(extras and extras[1]), marker=marker)
    if named is None:
        return Target(TargetKind.UNKNOWN)
    kind = TargetKind.NAME if _is_valid(text) else TargetKind.UNKNOWN
    return Target(kind, canonicalize_name(named[1]), _extras(named[2]), marker=marker)


def parse_editable(text: str) -> Target:
    """After -e, a bare word is a directory."""
    target = parse_target(text)
    if target.kind in (TargetKind.NAME, TargetKind.UNKNOWN):
        return parse_target(f"./{text}")
    return target


def _located(location: str) -> Target:
    if is_remote(location):
        return Target(TargetKind.URL, location=location)
    if file_url := _FILE_URL.match(location):
        if "#" in location:  # such as #subdirectory=
            return Target(TargetKind.UNKNOWN)
        location = unquote(location[file_url.end() :])
    return Target(TargetKind.PATH, location=location)


def _extras(text: str | None) -> tuple[str, ...]:
    return tuple(canonicalize_name(name) for name in re.findall(r"[\w.-]+", text or ""))


def _is_valid(text: str) -> bool:
    try:
        Requirement(text)
    except (InvalidRequirement, RecursionError):
        return False
    return True


class RequirementLine(NamedTuple):
    """A directive, and the file that it came from."""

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
        if target and target.kind is TargetKind.PATH:
            return target.location
        return None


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


def render_requirements(
    entries: Iterable[RequirementLine], top: Path, env: Mapping[str, str]
) -> str:
    """The entries as the text of one requirements file. `top` is the source's directory."""
    return "\n".join(str(_with_absolute_path(entry, top, env)) for entry in entries)


def _with_absolute_path(entry: RequirementLine, top: Path, env: Mapping[str, str]) -> Directive:
    """Make a path absolute: pip resolves it from the requirements file, which we have moved."""
    directive = entry.directive
    if directive.flag not in (Flag.INCLUDE, Flag.CONSTRAIN, Flag.FIND_LINKS):
        return directive
    value = expand(directive.value, env)
    if _URL.match(value):
        return directive
    path = top / os.path.dirname(entry.file) / value
    if directive.flag is not Flag.FIND_LINKS:
        return directive._replace(value=str(path))
    if os.path.exists(path):
        return directive._replace(value=path.as_uri())
    return directive


def is_direct(entry: RequirementLine, env: Mapping[str, str]) -> bool:
    """Whether a line names a URL or a wheel file. pip always installs any other path."""
    if entry.directive.flag is not Flag.REQUIREMENT or entry.is_constraint:
        return False
    target = parse_target(expand(entry.directive.value, env))
    return target.kind is TargetKind.URL or target.location.endswith(".whl")
