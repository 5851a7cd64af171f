"""Finds images by their keys, and reads their manifests, for the commands that describe a cache."""

from __future__ import annotations

import re
from typing import Any

from fatsqsh.cache.entry import is_newer
from fatsqsh.cache.files import read_json
from fatsqsh.cache.layout import Cache, names_in
from fatsqsh.guest.errors import Cause
from fatsqsh.support.errors import Failure, UsageError

_KINDS: dict[str, Any] = {
    "inputs": dict,
    "packages": dict,
    "steps": dict,
    "validators": dict,
    "layer": dict,
    "seconds": int | float,
}


def keys_in(cache: Cache, logs_too: bool = False) -> list[str]:
    if not cache.exists():
        return []
    found = [re.fullmatch(r"fat-([0-9a-f]{16})\.sqsh", name) for name in names_in(cache.root)]
    if logs_too:
        found += [
            re.fullmatch(r"([0-9a-f]{16})\..*log", name) for name in names_in(cache.root / "logs")
        ]
    return sorted({match[1] for match in found if match})


def full_key(cache: Cache, text: str, must_exist: bool = True, logs_too: bool = False) -> str:
    """The key that `text` begins. An image's path will do too."""
    if not (
        match := re.fullmatch(
            r"(?:(?:.*/)?fat-)?([0-9a-f]{1,16})(?:\.sqsh|\.json)?", text.strip().lower()
        )
    ):
        raise UsageError(
            f"{text!r} is not a key; give some of the 16 hex digits that `fatsqsh list` shows"
        )
    if len(match[1]) == 16 and not must_exist:
        return match[1]
    keys = [key for key in keys_in(cache, logs_too) if key.startswith(match[1])]
    if len(keys) > 1:
        raise UsageError(
            f"{text} begins {len(keys)} keys ({', '.join(keys[:4])}); give more digits"
        )
    if not keys:
        raise Failure(
            Cause.MISSING, f"no image in {cache.directory} has the key {text}; see `fatsqsh list`"
        )
    return keys[0]


def manifest_of(cache: Cache, key: str) -> dict[str, Any]:
    """Empty if it was purged or is of a newer format. A field of the wrong kind is left out."""
    manifest = read_json(cache.manifest(key))
    if is_newer(manifest):
        return {}
    return {
        name: value
        for name, value in manifest.items()
        if isinstance(value, _KINDS.get(name, object))
    }
