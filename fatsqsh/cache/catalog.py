"""Finds images by their keys and reads their manifests, for the commands that describe a cache."""

from __future__ import annotations

import os
import re

from fatsqsh.cache.entry import format_of, is_newer
from fatsqsh.cache.files import read_json
from fatsqsh.cache.layout import Area, Cache, Slot, modified, names_in
from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import Manifest
from fatsqsh.support.errors import Failure, UsageError
from fatsqsh.support.records import JsonObject, from_json, without_wrong_kinds

_KEY_LENGTH = 16
_IMAGE_NAME = r"fat-(?P<key>[0-9a-f]{16})\.sqsh"
_STACK_NAME = r"(?P<key>[0-9a-f]{16})\.sqsh"
_LOG_NAME = r"(?P<key>[0-9a-f]{16})\..*log"
_KEY_OR_PATH = r"(?:(?:.*/)?(?:fat-|stack-|stacks/))?(?P<digits>[0-9a-f]{1,16})(?:\.sqsh|\.json)?"


def keys_in(cache: Cache, logs_too: bool = False) -> list[str]:
    if not cache.exists():
        return []
    matches = [re.fullmatch(_IMAGE_NAME, name) for name in names_in(cache.root)]
    matches += [re.fullmatch(_STACK_NAME, name) for name in names_in(cache.area(Area.STACKS))]
    if logs_too:
        matches += [re.fullmatch(_LOG_NAME, name) for name in names_in(cache.area(Area.LOGS))]
    return sorted({match["key"] for match in matches if match})


def full_key(cache: Cache, text: str, must_exist: bool = True, logs_too: bool = False) -> str:
    """The key that `text` begins. An image's path will do too."""
    match = re.fullmatch(_KEY_OR_PATH, text.strip().lower())
    if not match:
        raise UsageError(
            f"{text!r} is not a key; give some of the 16 hex digits that `fatsqsh list` shows"
        )
    digits = match["digits"]
    if len(digits) == _KEY_LENGTH and not must_exist:
        return digits
    keys = [key for key in keys_in(cache, logs_too) if key.startswith(digits)]
    if len(keys) > 1:
        examples = ", ".join(keys[:4])
        raise UsageError(f"{text} begins {len(keys)} keys ({examples}); give more digits")
    if not keys:
        raise Failure(
            Cause.MISSING, f"no image in {cache.directory} has the key {text}; see `fatsqsh list`"
        )
    return keys[0]


def slots_of(cache: Cache, key: str) -> list[Slot]:
    """Its fat image and its layered entry, as far as it has them. The later build is first."""
    slots = [slot for slot in (cache.image(key), cache.stack(key)) if os.path.lexists(slot.path)]
    return sorted(slots, key=lambda slot: -modified(slot.path))


def latest_slot(cache: Cache, key: str) -> Slot:
    """That of the fat image, if the key has no entry."""
    return next(iter(slots_of(cache, key)), cache.image(key))


def manifest_of(cache: Cache, name: str) -> Manifest:
    """All of its fields are unknown if it was purged, or is of a newer format."""
    return from_json(Manifest, _readable_manifest(cache, name))


def stored_manifest(cache: Cache, name: str) -> JsonObject:
    """The manifest as it was written, with any fields that this release does not know."""
    return without_wrong_kinds(Manifest, _readable_manifest(cache, name))


def _readable_manifest(cache: Cache, name: str) -> JsonObject:
    document = read_json(cache.manifest(name))
    if is_newer(document, format_of(cache.slot(name))):
        return {}
    return document
