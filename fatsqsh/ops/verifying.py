"""Checks some images, or all the images, imported bases and layers of a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import SQUASHFS_KINDS, Cache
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
        names = [full_key(cache, prefix) for prefix in prefixes]
    else:
        names = sorted(item.name for item in Inventory(cache).images(*SQUASHFS_KINDS))
    slots = [cache.slot(name) for name in dict.fromkeys(names)]
    return VerifyReport([verify(cache, slot, deep, repair) for slot in slots])
