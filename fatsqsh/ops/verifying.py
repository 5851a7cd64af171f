"""Checks some images, or all the images, imported bases and layers of a cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, slots_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import lower_slots, peek
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import SQUASHFS_KINDS
from fatsqsh.cache.parts import Part, in_each_part
from fatsqsh.cache.verify import Verdict, VerifyState, verify
from fatsqsh.ops.names import parts_with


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
    if not prefixes:
        reports = in_each_part(cache, lambda part: _verify(part, _all_names(part), deep, repair))
        return VerifyReport([verdict for verdicts in reports.values() for verdict in verdicts])
    names: defaultdict[Part, list[str]] = defaultdict(list)
    for prefix in prefixes:
        for part in parts_with(cache, prefix):
            with part.acting() as own:
                names[part] += _slot_names(own, full_key(own, prefix))
    checked = []
    for part in names:
        with part.acting() as own:
            checked += _verify(own, names[part], deep, repair)
    return VerifyReport(checked)


def _all_names(cache: Cache) -> list[str]:
    return sorted(item.name for item in Inventory(cache).images(*SQUASHFS_KINDS))


def _verify(cache: Cache, names: Sequence[str], deep: bool, repair: bool) -> list[Verdict]:
    slots = [cache.slot(name) for name in dict.fromkeys(names)]
    # Layered entries go last, so that their verdicts reflect any repair of their base or layers.
    slots.sort(key=lambda slot: slot.is_layered)
    return [verify(cache, slot, deep, repair) for slot in slots]


def _slot_names(cache: Cache, key: str) -> list[str]:
    """The slots of the key's entries, and of the base and layers below a layered entry."""
    names = []
    for slot in slots_of(cache, key):
        names.append(slot.name)
        entry = slot.is_layered and peek(slot)
        if entry:
            names += lower_slots(entry)
    return names
