"""Plans what to remove, and carries that out. It may run twice at once, and be killed any time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import events
from fatsqsh.cache.entry import has_newer_format
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.layout import (
    SLOT_KINDS,
    SQUASHFS_KINDS,
    Cache,
    Kind,
    Slot,
    key_of,
    modified,
    remove,
)
from fatsqsh.cache.marks import clear_trap, take
from fatsqsh.cache.policy import (
    ActiveJobs,
    Decision,
    Reason,
    decide,
    decide_on_request,
    lease_holds,
)
from fatsqsh.model.key import FORMAT
from fatsqsh.support.units import DAY, HOUR

_START_OF_OUR_MANIFESTS = re.compile(rb'\{\s*"format": %d\b' % FORMAT)


class FreeSpace(NamedTuple):
    """So many bytes, or so many percent of the file system."""

    size: int = 0
    percent: float = 0

    def of(self, total: int) -> int:
        return max(self.size, int(total * self.percent / 100))


class Budget(NamedTuple):
    older_than: float = 7 * DAY
    max_size: int | None = None
    min_free: FreeSpace | None = None
    force: bool = False  # a use within the hour spares nothing


class Plan(NamedTuple):
    inventory: Inventory
    decisions: list[Decision]
    excess: int  # the bytes by which the cache was over its budget


def plan(cache: Cache, budget: Budget, active_jobs: ActiveJobs) -> Plan:
    inventory = Inventory(cache)
    excess = 0
    if budget.max_size is not None:
        excess = inventory.size - budget.max_size
    if budget.min_free is not None and cache.exists():
        space = cache.space()
        excess = max(excess, budget.min_free.of(space.total) - space.free)
    decisions = decide(
        inventory.items.values(),
        inventory.now,
        budget.older_than,
        excess,
        active_jobs,
        partial(_is_newer_format, cache),
        budget.force,
    )
    return Plan(inventory, decisions, excess)


def plan_removal(
    cache: Cache, inventory: Inventory, items: Iterable[Item], active_jobs: ActiveJobs
) -> Plan:
    is_newer_format = partial(_is_newer_format, cache)
    decisions = decide_on_request(items, inventory.now, active_jobs, is_newer_format)
    return Plan(inventory, decisions, excess=0)


def carry_out(
    cache: Cache, plan: Plan, active_jobs: ActiveJobs
) -> tuple[list[Decision], list[str]]:
    """The decisions as they turned out, and the errors."""
    for trap in plan.inventory.traps:
        clear_trap(Path(trap))
    outcomes = []
    errors = []
    gone: set[Item] = set()
    for decision in plan.decisions:
        item = decision.item
        try:
            if decision.remove and not gone.issuperset(item.dependents):
                decision = Decision(item, Reason.UNDER_AN_ENTRY)
            if decision.remove and not _remove(cache, item, decision.reason):
                decision = Decision(item, Reason.JUST_USED)
        except OSError as error:
            errors.append(f"cannot remove {item.name}: {error.strerror}")
            decision = Decision(item, Reason.ERROR, f"error: {error.strerror}")
        outcomes.append(decision)
        if decision.remove:
            gone.add(item)
    _remove_ended_leases(plan.inventory, active_jobs)
    _remove_stale_paths(plan.inventory)
    if cache.exists():
        events.expire(cache)
    return outcomes, errors


def _is_newer_format(cache: Cache, item: Item) -> bool:
    if item.kind not in SQUASHFS_KINDS:
        return False
    if item.replaced_key:
        return has_newer_format(Slot(item.replaced_key, Path(item.files[0])))
    # An image's first file is its manifest, whose first bytes usually settle the question. That is
    # several times cheaper than opening the image too.
    with suppress(OSError, IndexError):
        descriptor = os.open(item.files[0], os.O_RDONLY)
        try:
            if _START_OF_OUR_MANIFESTS.match(os.read(descriptor, 32)):
                return False
        finally:
            os.close(descriptor)
    return has_newer_format(cache.slot(item.name))


def _remove(cache: Cache, item: Item, reason: Reason) -> bool:
    """False if the item has changed or been used since the inventory."""
    if item.kind not in SLOT_KINDS or item.replaced_key:  # no caller is handed these
        Path(item.files[0]).unlink(missing_ok=True)
        return True
    slot = cache.slot(item.name)
    mark = cache.mark(item.name)
    has_image = item.image_time is not None

    def still_unused() -> bool:
        return (
            modified(mark) in (item.mark_time, 0)
            and modified(slot.path) in (item.image_time, 0)
            and not cache.pin(key_of(item.name)).exists()
            and not has_newer_format(slot)
        )

    if has_image and not take(cache, slot, still_unused):
        return False
    # A builder may be writing a new manifest, so the other files too go through a trap. The mark
    # goes last, so that a prune which is killed leaves the rest with its true age.
    files = sorted(map(Path, item.files), key=lambda path: path == mark)
    took_all = all(take(cache, slot._replace(path=path), still_unused) for path in files)
    if not took_all and not has_image:
        return False
    if not slot.is_layered and not cache.stack(item.name).path.exists():
        for lease in item.leases:
            remove(lease.path)
    if item.image_time is not None and item.kind == Kind.IMAGE:
        events.record_removal(cache, item.name, reason, item.image_time)
    return True


def _remove_ended_leases(inventory: Inventory, active_jobs: ActiveJobs) -> None:
    for item in inventory.items.values():
        for lease in item.leases:
            # A young lease may be for a job that was submitted after we asked Slurm.
            is_young = inventory.now - lease.time <= HOUR
            if not is_young and not lease_holds(lease, inventory.now, active_jobs):
                remove(lease.path)


def _remove_stale_paths(inventory: Inventory) -> None:
    for path in inventory.stale_paths:
        with suppress(OSError):  # a directory may have come into use again
            if os.path.isdir(path):
                os.rmdir(path)
            else:
                os.unlink(path)
