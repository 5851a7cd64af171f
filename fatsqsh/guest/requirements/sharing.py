"""Finds out what requirements depend on besides their text, so that their layer can be shared.

Only what is listed here is shared. Anything else may depend on something that we do not see.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Mapping

from fatsqsh.guest.requirements.grammar import VARIABLE, Flag, expand
from fatsqsh.guest.requirements.reader import Entry, is_inside
from fatsqsh.guest.requirements.targets import Kind, parse_target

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
_COMMIT_URL = re.compile(r"(git|hg)\+(https?|ssh|git)://[^#]*@[0-9a-f]{40}(#|$)")
_ASKABLE_URL = re.compile(r"(https?|git\+(https?|ssh|git))://")


class NotShared(Exception):
    """The message names the line and the reason."""

    def __init__(self, line: object, reason: str) -> None:
        super().__init__(f"{str(line)[:300]!r} {reason}")


class Needs:
    """What entries read. Raises NotShared for one whose needs cannot be known."""

    def __init__(self, tree: Path, directory: str, variables: Mapping[str, str]) -> None:
        """`directory` is where the installer runs. `variables` are all that the recipe declares."""
        self.paths: list[str] = []  # files and directories, from the top of the source
        self.urls: list[str] = []  # whose content can change under their name
        self._tree = tree
        self._directory = directory
        self._variables = variables

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if objection := self._add(entry):
                raise NotShared(entry.directive, objection)

    def _add(self, entry: Entry) -> str:
        directive = entry.directive
        for name in VARIABLE.findall(str(directive)):
            if name not in self._variables:
                return f"uses {name}, which is not in the recipe's secrets, pass-env or env"
        value = expand(directive.value, self._variables)
        if directive.flag in _SELF_CONTAINED:
            return ""
        if directive.flag in _INDEXES and re.match("https?://", value):
            return ""
        if directive.flag is Flag.FIND_LINKS:
            return self._add_path(os.path.join(os.path.dirname(entry.file), value))
        if directive.flag in (Flag.INCLUDE, Flag.CONSTRAIN):
            return "names a file that is not in the source"
        if directive.flag is Flag.EDITABLE:
            return "is editable, and its dependencies cannot be told apart from it"
        if directive.flag is not Flag.REQUIREMENT:
            return "is not understood"
        target = parse_target(value)
        if target.kind is Kind.NAME:
            return ""
        if target.kind is Kind.URL:
            return self._add_url(target.location, directive.has_hash)
        if target.kind is Kind.PATH:
            return self._add_path(os.path.join(self._directory, target.location))
        return "is not understood"

    def _add_url(self, url: str, has_hash: bool) -> str:
        if has_hash or _HASHED_URL.match(url) or _COMMIT_URL.match(url):
            return ""
        if not _ASKABLE_URL.match(url):
            return "names a URL that cannot be asked whether it has changed"
        self.urls.append(url)
        return ""

    def _add_path(self, path: str) -> str:
        full = self._tree / path
        if not is_inside(full, self._tree) or not os.path.exists(full):
            return "names a path that is not in the source"
        relative = os.path.relpath(full, self._tree)
        if os.path.realpath(full) != os.path.normpath(self._tree.resolve() / relative):
            return "names a path behind a link"
        self.paths.append(relative)
        return ""
