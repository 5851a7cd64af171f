"""Dependency layers. Each has a name of its own, so none is ever replaced under a reader."""

from __future__ import annotations

from collections.abc import Callable

from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Area, Cache, Slot, modified, names_in, unique
from fatsqsh.cache.marks import use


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
            if entry and suits(entry):
                return entry
        return None

    def new_slot(self) -> Slot:
        return self.cache.layer(f"{self.key}-{unique()}")

    def _slots(self) -> list[Slot]:
        slots = [
            self.cache.layer(name.removesuffix(".sqsh"))
            for name in names_in(self.cache.area(Area.LAYERS))
            if name.startswith(self.key)
        ]
        return sorted(slots, key=lambda slot: -modified(slot.path))
