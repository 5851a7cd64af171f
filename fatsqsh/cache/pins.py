"""Pins. Each holds one build, with all that it lies on, whatever its key is built into later.

A pin is a record in pins/, and an empty file beside the key's mark. Every release honours that
file. A record without it is void, since a release that knows no records has taken the pin off.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache.directory import Cache, read_json, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.cache.marks import set_pin
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import names_in
from fatsqsh.core.records import WrongKind, from_json

_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_LIKE_A_KEY = re.compile(r"(fat-|stack-)?[0-9a-f]{1,16}(\.sqsh|\.json)?", re.IGNORECASE)


class Pin(NamedTuple):
    key: str
    slot: str
    build: str
    lies_on: Sequence[str] = ()  # the ids of the builds below it
    name: str = ""
    note: str = ""
    owner: str = ""
    time: float = 0


def is_pin_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not _LIKE_A_KEY.fullmatch(text)


def parse_pin_name(text: str) -> str:
    if not is_pin_name(text):
        rule = "use letters, digits and . _ + -, and not hex digits alone"
        raise UsageError(f"{text!r} cannot name a pin; {rule}")
    return text


def find_pin(cache: Cache, name: str) -> Pin | None:
    """By its name, or by its key if it has no name."""
    with suppress(WrongKind, FileNotFoundError):
        pin = from_json(Pin, read_json(cache.pin_record(name)))
        is_sound = re.fullmatch(r"(stack-)?[0-9a-f]{16}", pin.slot) and pin.slot.endswith(pin.key)
        if is_sound and cache.pin(pin.key).exists():
            return pin
    return None


def all_pins(cache: Cache) -> list[Pin]:
    files = sorted(names_in(cache.area(Area.PINS)))
    return list(filter(None, (find_pin(cache, file.removesuffix(".json")) for file in files)))


def add_pin(cache: Cache, pin: Pin) -> None:
    if not cache.pin(pin.key).exists():
        _remove_void_records(cache, pin.key)
    write_record(cache, cache.pin_record(pin.name or pin.key), pin)
    set_pin(cache, pin.key, pinned=True)


def remove_pins(cache: Cache, key: str, name: str = "") -> list[Pin]:
    """Take off the pin of that name, or with no name all the pins of the key."""
    of_key = [pin for pin in all_pins(cache) if pin.key == key]
    removed = [pin for pin in of_key if name in ("", pin.name)]
    for pin in removed:
        cache.pin_record(pin.name or key).unlink(missing_ok=True)
    if removed == of_key:
        set_pin(cache, key, pinned=False)
    return removed


def _remove_void_records(cache: Cache, key: str) -> None:
    for path in cache.area(Area.PINS).glob("*.json"):
        if read_json(path).get("key") == key:
            path.unlink(missing_ok=True)
