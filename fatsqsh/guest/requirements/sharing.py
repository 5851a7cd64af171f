"""Decides whether requirements give the same packages whenever their text is the same.

Only what is listed here is shared. Anything else may depend on more than its text.
"""

from __future__ import annotations

import re
from typing import Iterable

from fatsqsh.guest.requirements.grammar import VARIABLE, Flag
from fatsqsh.guest.requirements.reader import Entry
from fatsqsh.guest.requirements.targets import Kind

_SELF_CONTAINED = (
    Flag.NO_INDEX,
    Flag.TRUSTED_HOST,
    Flag.PRE,
    Flag.PREFER_BINARY,
    Flag.REQUIRE_HASHES,
    Flag.USE_FEATURE,
    Flag.NO_BINARY,
    Flag.ONLY_BINARY,
)
_INDEXES = (Flag.INDEX_URL, Flag.EXTRA_INDEX_URL, Flag.FIND_LINKS)
_HASHED_URL = re.compile(r"https?://[^#]*#(.*&)?sha(256|384|512)=[0-9a-f]{64}")
_COMMIT_URL = re.compile(r"(git|hg)\+(https?|ssh)://[^#]*@[0-9a-f]{40}(#|$)")


def why_not_shared(entries: Iterable[Entry]) -> str:
    """The first line that stands in the way, with the reason. Nothing if there is none."""
    for entry in entries:
        if objection := _objection(entry):
            return f"{str(entry.directive)!r} {objection}"
    return ""


def _objection(entry: Entry) -> str:
    directive = entry.directive
    if VARIABLE.search(str(directive)):
        return "uses a variable"
    if directive.flag in _SELF_CONTAINED:
        return ""
    if directive.flag in _INDEXES:
        return "" if re.match("https?://", directive.value) else "points into the tarball"
    if directive.flag in (Flag.INCLUDE, Flag.CONSTRAIN):
        return "names a file that is not in the tarball"
    if directive.flag is Flag.EDITABLE:
        return "is editable"
    target = entry.target
    if target is None or target.kind is Kind.UNKNOWN:
        return "is not understood"
    if target.kind is Kind.PATH:
        return "points into the tarball"
    if target.kind is Kind.URL and not _is_pinned(target.location, directive.has_hash):
        return "names an unpinned URL or branch"
    return ""


def _is_pinned(url: str, has_hash: bool) -> bool:
    return has_hash or bool(_HASHED_URL.match(url) or _COMMIT_URL.match(url))
