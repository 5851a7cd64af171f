"""Writes entries as the files that pip or uv is given."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Mapping

from fatsqsh.guest.requirements.grammar import Directive, Flag, expand
from fatsqsh.guest.requirements.reader import Entry

_URL = re.compile(r"[A-Za-z][\w+.-]*:")


def render(entries: Iterable[Entry], top: Path, env: Mapping[str, str]) -> str:
    """One file's text. `top` is where the source lies."""
    return "\n".join(str(_anchored(entry, top, env)) for entry in entries)


def _anchored(entry: Entry, top: Path, env: Mapping[str, str]) -> Directive:
    """pip looks for these files beside the one that names them, which is now elsewhere."""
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
