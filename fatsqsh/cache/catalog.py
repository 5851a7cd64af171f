"""Finds images by key, reads their manifests, and manages the logs of their builds."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache, Readers, json_bytes, read_json, replace_file
from fatsqsh.cache.entry import format_of, is_newer
from fatsqsh.cache.layout import Area, Slot, key_of
from fatsqsh.cache.pins import all_pins, find_pin, is_pin_name
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.files import modified, names_in, names_unless_link, remove
from fatsqsh.core.manifest import Manifest
from fatsqsh.core.records import JsonObject, from_json
from fatsqsh.core.report import END_KEPT, START_KEPT, gap
from fatsqsh.core.units import DAY

_KEY_LENGTH = 16
_IMAGE_NAME = r"fat-(?P<key>[0-9a-f]{16})\.sqsh"
_STACK_NAME = r"(?P<key>[0-9a-f]{16})\.sqsh"
_OTHER_NAME = r"(?:stack-)?(?P<key>[0-9a-f]{16})[.-].*"
_KEPT_NAME = r"(?P<key>[0-9a-f]{16})\.(?P<build>[0-9a-f-]+)\.json"
_LONGEST_REASON = 1 << 13
MANIFESTS_KEPT = 90 * DAY
_KEY_OR_PATH = r"(?:(?:.*/)?(?:fat-|stack-|stacks/))?(?P<digits>[0-9a-f]{1,16})(?:\.sqsh|\.json)?"


class NoSuchName(UsageError):
    """A word is neither a key nor a pin's name."""


def keys_in(cache: Cache, logs_too: bool = False) -> list[str]:
    if not cache.exists():
        return []
    matches = [re.fullmatch(_IMAGE_NAME, name) for name in names_in(cache.root)]
    matches += [re.fullmatch(_STACK_NAME, name) for name in names_in(cache.area(Area.STACKS))]
    if logs_too:
        matches += [re.fullmatch(_KEPT_NAME, name) for name in names_in(cache.area(Area.MANIFESTS))]
        for area in (Area.LOGS, Area.SNAPSHOTS, Area.HELD):
            matches += [re.fullmatch(_OTHER_NAME, name) for name in names_in(cache.area(area))]
    return sorted({match["key"] for match in matches if match})


def is_like_a_key(text: str) -> bool:
    return bool(re.fullmatch(_KEY_OR_PATH, text.strip().lower())) and not re.search(r"[:@#]", text)


def full_key(cache: Cache, text: str, must_exist: bool = True, logs_too: bool = False) -> str:
    """The full key for `text`, which is a prefix of a key or an image's path."""
    if is_pin_name(text):
        if pin := find_pin(cache, text):
            return pin.key
        message = f"{text!r} is not a key, and {cache.directory} has no pin of that name"
        raise NoSuchName(f"{message}; see `fatsqsh list`")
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
    """The key's fat image and layered entry, where they exist, the newest first."""
    slots = [slot for slot in (cache.image(key), cache.stack(key)) if os.path.lexists(slot.path)]
    return sorted(slots, key=lambda slot: -modified(slot.path))


def latest_slot(cache: Cache, key: str) -> Slot:
    """The slot of the key's newest build, or of its fat image if nothing is built."""
    return next(iter(slots_of(cache, key)), cache.image(key))


def manifest_of(cache: Cache, name: str) -> Manifest:
    """The slot's manifest. It is blank if the file was purged, is damaged or has a newer format."""
    return from_json(Manifest, _readable_manifest(cache, name)) or Manifest()


def stored_manifest(cache: Cache, name: str) -> JsonObject:
    """The manifest as it was written, with any fields that this release does not know."""
    document = _readable_manifest(cache, name)
    return document if from_json(Manifest, document) else {}


def keep_manifest(cache: Cache, name: str) -> None:
    """Copy a slot's manifest to where it outlives the image. Nothing depends on the copy."""
    document = read_json(cache.manifest(name))
    build = str(document.get("id"))
    if re.fullmatch(r"[0-9a-f-]+", build):
        with suppress(OSError):
            kept = cache.kept_manifest(key_of(name), build)
            replace_file(cache.made_from(cache.manifest(name)), kept, json_bytes(document))


def kept_manifests(cache: Cache, key: str) -> list[Path]:
    """The one that was kept last comes first."""
    paths = cache.area(Area.MANIFESTS).glob(f"{key}.*.json")
    return sorted(paths, key=modified, reverse=True)


def expire_manifests(cache: Cache, now: float) -> None:
    directory = cache.area(Area.MANIFESTS)
    pinned = {pin.build for pin in all_pins(cache)}
    for name in names_unless_link(directory):
        match = re.fullmatch(_KEPT_NAME, name)
        is_old = now - modified(directory / name) > MANIFESTS_KEPT
        if match and is_old and match["build"] not in pinned:
            remove(directory / name)


def _readable_manifest(cache: Cache, name: str) -> JsonObject:
    document = read_json(cache.manifest(name))
    if is_newer(document, format_of(cache.slot(name))):
        return {}
    return document


def for_logs(cache: Cache) -> Cache:
    """A log is begun before it is known whether the base needs a login."""
    return cache.restricted(Readers.GROUP)


class BuildLog:
    """The log of one build attempt. Every method times out if the file system hangs."""

    def __init__(self, cache: Cache, key: str) -> None:
        self._cache = cache
        self.path = cache.new_log(key)

    def open(self) -> int:
        """A descriptor for `report.recording`."""
        flags = os.O_EXCL | os.O_APPEND
        return self._cache.with_timeout(lambda: for_logs(self._cache).open(self.path, flags))

    def end_with(self, text: str) -> None:
        """Append a failed build's final message. Call this while the log is being recorded."""
        self._cache.with_timeout(lambda: report.log(text))

    def discard(self) -> None:
        self._cache.with_timeout(lambda: remove(self.path))

    def publish(self, name: str) -> None:
        """Make this the log of the image in slot `name`. Errors are ignored: logs are optional."""
        with suppress(OSError, Failure):
            self._cache.with_timeout(lambda: os.rename(self.path, self._cache.log(name)))


def text_of_log(path: Path) -> str:
    """A log's text, without the middle if it is too long. Format 1 had no size limit."""
    with open(path, "rb") as file:
        middle = os.fstat(file.fileno()).st_size - START_KEPT - END_KEPT
        data = file.read(START_KEPT)
        if middle > END_KEPT:  # our own logs pass the limit by a line or two
            file.seek(middle, os.SEEK_CUR)
            data += b"\n" + gap(f"{middle:,} bytes")
        data += file.read(2 * END_KEPT)
    return data.decode(errors="replace")


def latest_log(cache: Cache, key: str) -> Path | None:
    """The log of the last attempt, whether or not it succeeded."""
    logs = cache.area(Area.LOGS).glob(f"{key}.*log")
    build_logs = [log for log in logs if not log.name.endswith(".sbatch.log")]
    build_logs += cache.area(Area.STACKS).glob(f"{key}.log")
    return max(build_logs, key=modified, default=None)


def why_failed(log: Path) -> str:
    """The reason at the end of a build's log. Empty if the log ends with none."""
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _LONGEST_REASON))
        reasons = re.findall(r"(?m)^[\d:]+ failed: (.*)", file.read().decode(errors="replace"))
        return "".join(reasons[-1:])
    return ""
