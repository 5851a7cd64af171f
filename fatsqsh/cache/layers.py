"""Dependency layers. Each has a name of its own, so none is ever replaced under a reader."""

from __future__ import annotations

from collections.abc import Callable

from fatsqsh.cache.entry import Entry, peek
from fatsqsh.cache.layout import Area, Cache, Slot, modified, names_in
from fatsqsh.cache.marks import use

_MOST_RECENT = 30


class Layers:
    """The layers of one key that a build may use.

    Those that exist already count only if they are younger than `max_age`, and `refresh` is off.
    Those that another builder publishes from now on always count.
    """

    def __init__(self, cache: Cache, key: str, max_age: float, refresh: bool = False) -> None:
        self.cache = cache
        self.key = key
        self.claim_name = cache.layer(key).name
        oldest = cache.read_clock() - max_age
        self._expired = {slot for slot in self._slots() if refresh or modified(slot.path) <= oldest}

    def newest(self, suits: Callable[[Entry], bool]) -> Entry | None:
        for slot in self._slots():
            if slot in self._expired:
                continue
            entry = use(self.cache, slot)
            # One that has no stamp was cut short, and nothing could name it as its support.
            if entry and entry.stamp.id and suits(entry):
                return entry
        return None

    def _slots(self) -> list[Slot]:
        return _newest_first(self.cache, lambda name: name.startswith(self.key))


def recent_layers(cache: Cache, family: str) -> list[Entry]:
    """The last layers of one step, whatever their keys. Looking at them is no use of them."""
    slots = _newest_first(cache, lambda name: name.partition("-")[2].startswith(family))
    return [entry for entry in map(peek, slots[:_MOST_RECENT]) if entry]


def _newest_first(cache: Cache, is_wanted: Callable[[str], bool]) -> list[Slot]:
    names = filter(is_wanted, names_in(cache.area(Area.LAYERS)))
    slots = [cache.layer(name.removesuffix(".sqsh")) for name in names]
    return sorted(slots, key=lambda slot: -modified(slot.path))
