"""Checks some images, or all the images, imported bases and layers of a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, slots_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import lower_slots, peek
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import SQUASHFS_KINDS
from fatsqsh.cache.verify import Verdict, VerifyState, verify


class VerifyReport(NamedTuple):
    checked: list[Verdict]

    @property
    def damaged(self) -> int:
        """How many were damaged or unreadable, whether or not they have been removed."""
        return sum(
            verdict.state not in (VerifyState.OK, VerifyState.SKIPPED) for verdict in self.checked
        )


def verify_cache(
    cache: Cache, prefixes: Sequence[str] = (), deep: bool = False, repair: bool = False
) -> VerifyReport:
    """Check the keys that start with `prefixes`, or the whole cache if there are none."""
    if prefixes:
        names = []
        for prefix in prefixes:
            names += _slot_names(cache, full_key(cache, prefix))
    else:
        names = sorted(item.name for item in Inventory(cache).images(*SQUASHFS_KINDS))
    slots = [cache.slot(name) for name in dict.fromkeys(names)]
    # Layered entries go last, so that their verdicts reflect any repair of their base or layers.
    slots.sort(key=lambda slot: slot.is_layered)
    return VerifyReport([verify(cache, slot, deep, repair) for slot in slots])


def _slot_names(cache: Cache, key: str) -> list[str]:
    """The slots of the key's entries, and of the base and layers below a layered entry."""
    names = []
    for slot in slots_of(cache, key):
        names.append(slot.name)
        entry = slot.is_layered and peek(slot)
        if entry:
            names += lower_slots(entry)
    return names
