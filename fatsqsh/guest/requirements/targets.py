"""What a requirement points to: a name on an index, a URL, or a path."""

from __future__ import annotations

import re
from enum import Enum
from typing import NamedTuple
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_REMOTE = re.compile(r"(https?|ftp|(git|hg|svn|bzr)(\+\w+)?):", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(//(localhost)?(?=/))?", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|tar\.(gz|bz2|xz|lz|lzma)|tgz|tbz|txz|tlz)$", re.IGNORECASE)
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\[\]]*)\])?\s*")
_EXTRAS = re.compile(r"\[([^\[\]]*)\]$")


class Kind(Enum):
    NAME = "name"
    URL = "url"
    PATH = "path"
    UNKNOWN = "unknown"


class Target(NamedTuple):
    kind: Kind
    name: str = ""  # normalised; empty where the line does not give it
    extras: tuple[str, ...] = ()
    location: str = ""  # the URL or the path
    marker: str = ""


def is_remote(location: str) -> bool:
    return bool(_REMOTE.match(location))


def parse_target(text: str) -> Target:
    # A URL may hold a semicolon, so there a marker needs white space beside its own.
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
        return Target(Kind.URL, location=head, marker=marker)
    if "/" in bare or bare.startswith((".", "file:")) or _ARCHIVE.search(bare):
        return _located(bare)._replace(extras=_extras(extras and extras[1]), marker=marker)
    if named is None:
        return Target(Kind.UNKNOWN)
    kind = Kind.NAME if _is_valid(text) else Kind.UNKNOWN
    return Target(kind, canonicalize_name(named[1]), _extras(named[2]), marker=marker)


def parse_editable(text: str) -> Target:
    """After -e, a bare word is a directory."""
    target = parse_target(text)
    if target.kind in (Kind.NAME, Kind.UNKNOWN):
        return parse_target(f"./{text}")
    return target


def _located(location: str) -> Target:
    if is_remote(location):
        return Target(Kind.URL, location=location)
    if file_url := _FILE_URL.match(location):
        if "#" in location:  # such as #subdirectory=
            return Target(Kind.UNKNOWN)
        location = unquote(location[file_url.end() :])
    return Target(Kind.PATH, location=location)


def _extras(text: str | None) -> tuple[str, ...]:
    return tuple(canonicalize_name(name) for name in re.findall(r"[\w.-]+", text or ""))


def _is_valid(text: str) -> bool:
    try:
        Requirement(text)
    except (InvalidRequirement, RecursionError):
        return False
    return True
