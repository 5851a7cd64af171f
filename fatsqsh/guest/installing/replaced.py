"""Notices packages of the base that an install replaces, such as a vendor's build of torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Mapping

from fatsqsh.guest.common import HOME_IN_IMAGE
from fatsqsh.guest.installing.packages import ask_python
from fatsqsh.guest.replacement import Replacement

# It lies in the image only while that is being made, and so passes from a layer to the next step.
_BASE_VERSIONS = Path(HOME_IN_IMAGE, "base-packages.json")


def note_base_packages(env: Mapping[str, str]) -> None:
    """Call this before any step. Only the first call on a base has an effect."""
    if not _BASE_VERSIONS.exists():
        _BASE_VERSIONS.parent.mkdir(exist_ok=True)
        _BASE_VERSIONS.write_text(json.dumps(ask_python(env).versions()))


def take_replacements(versions: Mapping[str, str]) -> list[Replacement]:
    """Call this after the last step, with what is installed then."""
    before = json.loads(_BASE_VERSIONS.read_text())
    _BASE_VERSIONS.unlink()
    changed = [name for name in before if versions.get(name, before[name]) != before[name]]
    return [Replacement(name, before[name], versions[name]) for name in changed]


def describe(replacements: list[Replacement]) -> str:
    return f"replaced packages of the base: {', '.join(map(str, replacements))}"
