"""A line of a requirements file as a record, what it names, and the way back to text."""

from __future__ import annotations

import os
import re
import shlex
from enum import Enum
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")

_REMOTE = re.compile(r"(https?|ftp|(git|hg|svn|bzr)(\+\w+)?):", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(//(localhost)?(?=/))?", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|tar\.(gz|bz2|xz|lz|lzma)|tgz|tbz|txz|tlz)$", re.IGNORECASE)
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\[\]]*)\])?\s*")
_EXTRAS = re.compile(r"\[([^\[\]]*)\]$")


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


SWITCHES = (Flag.NO_INDEX, Flag.PRE, Flag.PREFER_BINARY, Flag.REQUIRE_HASHES)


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
        elif self.flag in SWITCHES:
            words = [self.flag.value]
        elif not re.search(r"""[\s'"\\]""", self.value):  # uv reads some quotes literally
            words = [self.flag.value, self.value]
        words += [f"{option.flag.value}={shlex.quote(option.value)}" for option in self.options]
        return " ".join(words)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Like pip, leave a ${NAME} that is unset or empty as it is."""
    return VARIABLE.sub(lambda found: variables.get(found[1]) or found[0], text)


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
