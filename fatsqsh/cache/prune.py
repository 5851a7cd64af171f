"""Makes a plan of what to remove, and carries it out. It may run twice at once, and be killed at any point."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import events
from fatsqsh.cache.entry import has_newer_format
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.layout import Cache, modified, remove
from fatsqsh.cache.marks import clear_trap, mark_path, take
from fatsqsh.cache.policy import ActiveJobs, Decision, decide, lease_holds
from fatsqsh.model.key import FORMAT
from fatsqsh.support.units import HOUR

_USUAL_START = re.compile(rb'\{\s*"format": %d\b' % FORMAT).match


class Budget(NamedTuple):
    older_than: float
    max_size: int | None = None
    min_free: Callable[[int], int] | None = None  # bytes, given the size of the file system


class Plan(NamedTuple):
    inventory: Inventory
    decisions: list[Decision]
    excess: int  # the bytes by which the cache was over its budget


def plan(cache: Cache, budget: Budget, active_jobs: ActiveJobs) -> Plan:
    inventory, excess = Inventory(cache), 0
    if budget.max_size is not None:
        excess = sum(item.size for item in inventory.items.values()) - budget.max_size
    if budget.min_free and cache.exists():
        status = os.statvfs(cache.root)
        excess = max(
            excess,
            budget.min_free(status.f_blocks * status.f_frsize) - status.f_bavail * status.f_frsize,
        )

    def is_newer_format(item: Item) -> bool:
        if item.kind in ("log", "leftover"):
            return False
        # A manifest's first bytes usually settle it. That is several times cheaper than opening the image too.
        with suppress(OSError, IndexError):
            descriptor = os.open(item.files[0], os.O_RDONLY)
            try:
                if _USUAL_START(os.read(descriptor, 32)):
                    return False
            finally:
                os.close(descriptor)
        return has_newer_format(item.slot(cache))

    items = inventory.items.values()
    return Plan(
        inventory,
        decide(items, inventory.now, budget.older_than, excess, active_jobs, is_newer_format),
        excess,
    )


def carry_out(
    cache: Cache, plan: Plan, active_jobs: ActiveJobs
) -> tuple[list[Decision], list[str]]:
    """The decisions as they turned out, and the errors."""
    outcome, errors, inventory = [], [], plan.inventory
    for trap in inventory.traps:
        clear_trap(Path(trap))
    for decision in plan.decisions:
        try:
            if decision.remove and not _remove(cache, decision.item, decision.reason):
                decision = Decision(decision.item, False, "changed or used just now")
        except OSError as error:
            errors.append(f"cannot remove {decision.item.name}: {error.strerror}")
            decision = Decision(decision.item, False, f"error: {error.strerror}")
        outcome.append(decision)
    for lease in (lease for item in inventory.items.values() for lease in item.leases):
        if inventory.now - lease.time > HOUR and not lease_holds(lease, inventory.now, active_jobs):
            remove(Path(lease.path))
    for path in inventory.stale_paths:
        with suppress(OSError):
            os.rmdir(path) if os.path.isdir(path) else os.unlink(path)
    if cache.exists():
        events.expire(cache)
    return outcome, errors


def _remove(cache: Cache, item: Item, reason: str) -> bool:
    if item.kind in ("log", "leftover"):
        Path(item.files[0]).unlink(missing_ok=True)
        return True
    slot = item.slot(cache)

    def still_unused() -> bool:
        return (
            modified(mark_path(cache, item.name)) in (item.mark_time, 0)
            and modified(slot.path) in (item.image_time, 0)
            and not mark_path(cache, item.name, ".pin").exists()
            and not has_newer_format(slot)
        )

    # A builder may be writing a new manifest, so the other files go the way the image does.
    # The mark goes last, so that a prune which is killed leaves the rest with its true age.
    files = sorted(map(Path, item.files), key=lambda path: path.name == item.name)
    if item.image_time is not None and not take(cache, slot, still_unused):
        return False
    if (
        not all(take(cache, slot._replace(path=path), still_unused) for path in files)
        and item.image_time is None
    ):
        return False
    for lease in item.leases:
        remove(Path(lease.path))
    if item.kind == "image" and item.image_time is not None:
        events.record(cache, "pruned", item.name, reason=reason)
    return True
