"""Pins. Each holds one build, with all that it lies on, whatever its key is built into later.

A pin is a record in pins/, one for each user, build and name, so that no pin overwrites another.
A key with pins also has an empty file beside its mark, which a running prune looks at last of all.
That file alone is a pin too, of the key's latest build.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from fatsqsh.cache.directory import Cache, read_json, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.cache.marks import set_pin
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import names_in
from fatsqsh.core.records import Record, from_json
from fatsqsh.core.request import digest

_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_PINNED_SLOT = re.compile(r"(stack-)?[0-9a-f]{16}|base-[0-9a-f]{16}-[0-9a-f]+")
_LIKE_A_KEY = re.compile(r"(fat-|stack-)?[0-9a-f]{1,16}(\.sqsh|\.json)?", re.IGNORECASE)


class Pin(Record):
    key: str
    slot: str
    build: str
    lies_on: Sequence[str] = ()  # the ids of the builds below it
    name: str = ""
    note: str = ""
    owner: str = ""
    time: float = 0
    image: str = ""  # of an import, whose `key` is its slot: its name in the registry

    @property
    def label(self) -> str:
        """What --key takes for exactly this build."""
        return self.name or f"{self.key}.{self.build}"


def is_pin_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not _LIKE_A_KEY.fullmatch(text)


def parse_pin_name(text: str) -> str:
    if not is_pin_name(text):
        rule = "use letters, digits and . _ + -, and not hex digits alone"
        raise UsageError(f"{text!r} cannot name a pin; {rule}")
    return text


def find_pin(cache: Cache, text: str) -> Pin | None:
    """The earliest pin with this label, or of this key."""
    pins = [pin for pin in all_pins(cache) if text in (pin.label, pin.key)]
    return min(pins, key=lambda pin: pin.time, default=None)


def all_pins(cache: Cache) -> list[Pin]:
    return list(_records(cache).values())


def add_pin(cache: Cache, pin: Pin) -> None:
    """Raises a UsageError if the pin's name is another build's."""
    _require_free_name(cache, pin)
    path = cache.pin_record(f"{pin.key}.{digest([pin.owner, pin.build, pin.name])}")
    write_record(cache, path, pin)
    try:
        _require_free_name(cache, pin)  # another user may have taken it at the same moment
    except UsageError:
        path.unlink(missing_ok=True)
        raise
    set_pin(cache, pin.key, pinned=True)


def remove_pins(cache: Cache, key: str, pins: Sequence[Pin]) -> None:
    for path, pin in _records(cache).items():
        if pin in pins:
            path.unlink(missing_ok=True)
    if not find_pin(cache, key):
        set_pin(cache, key, pinned=False)


def _require_free_name(cache: Cache, pin: Pin) -> None:
    for other in all_pins(cache):
        if other.label == pin.label and other.build != pin.build:
            problem = f"{pin.name} names another build, of {other.key}, for {other.owner}"
            raise UsageError(f"{problem}; choose another name, or `fatsqsh unpin {pin.name}`")


def _records(cache: Cache) -> dict[Path, Pin]:
    records = {}
    for name in sorted(names_in(cache.area(Area.PINS))) if cache.exists() else ():
        path = cache.area(Area.PINS) / name
        pin = from_json(Pin, read_json(path))
        if pin and _PINNED_SLOT.fullmatch(pin.slot) and pin.slot.endswith(pin.key):
            records[path] = pin
    return records
