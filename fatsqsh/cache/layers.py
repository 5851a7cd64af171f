"""Finds step layers and build caches. Names are unique, so none is replaced under a reader."""

from __future__ import annotations

from collections.abc import Callable

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry, peek
from fatsqsh.cache.layout import Area, Kind, Slot
from fatsqsh.cache.marks import use
from fatsqsh.core.files import modified

_MOST_RECENT = 30
WHOLE_COMMIT = "c0c0c0c0"  # stands in the name of a whole commit's layer, for its step's identity
CACHE_MOUNT = "cac4e0"  # begins the key of a cache mount, which is kept as compiled wheels are


class Layers:
    """The layers of one key that a build may use.

    Existing layers count only if they are younger than `max_age` and `refresh` is off. Layers that
    another builder publishes from now on always count.
    """

    def __init__(self, cache: Cache, key: str, max_age: float, refresh: bool = False) -> None:
        self.cache = cache
        self.key = key
        self.claim_name = cache.layer(key).name
        oldest = cache.read_clock() - max_age
        self._expired = {slot for slot in self._slots() if refresh or modified(slot.path) <= oldest}

    @property
    def has_expired(self) -> bool:
        return bool(self._expired)

    def newest(self, suits: Callable[[Entry], bool]) -> Entry | None:
        for slot in self._slots():
            if slot in self._expired:
                continue
            entry = use(self.cache, slot)
            # A layer without a stamp was cut short, and has no id for higher layers to record.
            if entry and entry.stamp.id and suits(entry):
                return entry
        return None

    def _slots(self) -> list[Slot]:
        return _newest_first(self.cache, lambda name: name.startswith(self.key))


def recent_layers(cache: Cache, step_identity: str) -> list[Entry]:
    """The newest layers of one step, whatever their keys. They are not marked as used."""
    slots = _newest_first(cache, lambda name: name.partition("-")[2].startswith(step_identity))
    return [entry for entry in map(peek, slots[:_MOST_RECENT]) if entry]


def versions_of_build_cache(cache: Cache, key: str) -> list[Slot]:
    """The stored versions of one directory that builds reuse, the newest first."""
    names = [name for name in cache.names_in(Area.WHEELS) if name.startswith(f"{key}-")]
    slots = [cache.wheels(name.removesuffix(".sqsh")) for name in names]
    return sorted(slots, key=lambda slot: -modified(slot.path))


def _newest_first(cache: Cache, is_wanted: Callable[[str], bool]) -> list[Slot]:
    names = filter(is_wanted, cache.names_in(Area.LAYERS))
    slots = [cache.layer(name.removesuffix(".sqsh")) for name in names]
    return sorted(slots, key=lambda slot: -modified(slot.path))


def is_whole_commit(slot_name: str) -> bool:
    return slot_name.startswith(Kind.LAYER) and f"-{WHOLE_COMMIT}" in slot_name
