"""Checks some images, or all the images, imported bases and layers of a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, slots_of
from fatsqsh.cache.entry import peek
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import SQUASHFS_KINDS, Cache
from fatsqsh.cache.supports import supporting_slots
from fatsqsh.cache.verify import State, Verdict, verify

__all__ = ["State", "Verdict", "VerifyReport", "verify_cache"]


class VerifyReport(NamedTuple):
    checked: list[Verdict]

    @property
    def damaged(self) -> int:
        """How many were damaged or unreadable, whether or not they have been removed."""
        return sum(verdict.state not in (State.OK, State.SKIPPED) for verdict in self.checked)


def verify_cache(
    cache: Cache, prefixes: Sequence[str] = (), deep: bool = False, repair: bool = False
) -> VerifyReport:
    """With no prefixes of keys, it checks everything."""
    if prefixes:
        names = []
        for prefix in prefixes:
            names += _names_of(cache, full_key(cache, prefix))
    else:
        names = sorted(item.name for item in Inventory(cache).images(*SQUASHFS_KINDS))
    slots = [cache.slot(name) for name in dict.fromkeys(names)]
    # Layered entries go last, so that a repair of what they lie on shows in their verdicts.
    slots.sort(key=lambda slot: slot.is_layered)
    return VerifyReport([verify(cache, slot, deep, repair) for slot in slots])


def _names_of(cache: Cache, key: str) -> list[str]:
    """Of its entries, and of what they lie on."""
    names = []
    for slot in slots_of(cache, key):
        names.append(slot.name)
        entry = slot.is_layered and peek(slot)
        if entry:
            names += supporting_slots(entry)
    return names
