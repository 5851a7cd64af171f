"""Plans what to remove, and removes it. Prunes may run concurrently and be killed at any time."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import events
from fatsqsh.cache.catalog import expire_manifests, keep_manifest
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import has_newer_format
from fatsqsh.cache.inventory import Inventory, Item, Lease
from fatsqsh.cache.layout import SLOT_KINDS, SQUASHFS_KINDS, Area, Kind, Slot, key_of
from fatsqsh.cache.marks import clear_trap, take
from fatsqsh.cache.parts import Part, in_each_part
from fatsqsh.cache.patches import expire_patches
from fatsqsh.core.files import modified, remove
from fatsqsh.core.request import FORMAT
from fatsqsh.core.units import DAY, HOUR, DiskShare

# The ids of a cluster's pending and running jobs, or None where that cluster cannot be asked.
ActiveJobs = Callable[[str], set[str] | None]

# How long a lease holds when its cluster cannot be asked whether the job is still there.
UNCHECKED_LEASE = 30 * DAY

_START_OF_OUR_MANIFESTS = re.compile(rb'\{\s*"format": %d\b' % FORMAT)


class Reason(StrEnum):
    # To remove an item:
    LEFT_OVER = "left over"
    TOO_OLD = "too old"
    OVER_BUDGET = "over the budget"
    ASKED = "asked for with `fatsqsh rm`"
    # To spare it:
    PINNED = "pinned"
    BEING_BUILT = "being built"
    LEASED = "leased"
    RECENTLY_USED = "used within the hour"
    UNDER_A_BUILD = "a build may be using it"
    UNDER_AN_ENTRY = "under a layered entry"
    NEWER_FORMAT = "newer format"
    JUST_USED = "changed or used just now"
    ERROR = "error"


_REASONS_TO_REMOVE = frozenset({Reason.LEFT_OVER, Reason.TOO_OLD, Reason.OVER_BUDGET, Reason.ASKED})


class Decision(NamedTuple):
    item: Item
    reason: Reason
    wording: str = ""  # for people, where there is more to say than the reason

    @property
    def remove(self) -> bool:
        return self.reason in _REASONS_TO_REMOVE


def lease_holds(lease: Lease, now: float, active_jobs: ActiveJobs) -> bool:
    jobs = active_jobs(lease.cluster)
    if jobs is None:
        return now - lease.time < UNCHECKED_LEASE
    return lease.job in jobs


def decide(
    items: Iterable[Item],
    now: float,
    older_than: float,
    excess: int,
    active_jobs: ActiveJobs,
    is_newer_format: Callable[[Item], bool],
    force: bool = False,
) -> list[Decision]:
    """Choose the items that are too old, then the least recently used until `excess` bytes go.

    The result also lists the items that were chosen but spared, with the reason. With `force`, a
    use within the last hour does not spare an item.
    """
    decisions = []
    to_remove: set[Item] = set()
    for item in sorted(items, key=_order_of_removal):
        reason = _reason_to_remove(item, now, older_than, excess)
        if not reason:
            break
        spared = _protection(item, now, active_jobs, force)
        decision = spared or _unless_needed(item, reason, to_remove, is_newer_format)
        decisions.append(decision)
        if decision.remove:
            to_remove.add(item)
            excess -= item.size
    return decisions


def decide_on_request(
    items: Iterable[Item],
    now: float,
    active_jobs: ActiveJobs,
    is_newer_format: Callable[[Item], bool],
) -> list[Decision]:
    """Choose all of `items`. A recent use spares none, but the other reasons to spare apply."""
    decisions = []
    to_remove: set[Item] = set()
    for item in sorted(items, key=lambda item: item.height):
        spared = _protection(item, now, active_jobs, force=True)
        decision = spared or _unless_needed(item, Reason.ASKED, to_remove, is_newer_format)
        decisions.append(decision)
        if decision.remove:
            to_remove.add(item)
    return decisions


def _unless_needed(
    item: Item, reason: Reason, to_remove: set[Item], is_newer_format: Callable[[Item], bool]
) -> Decision:
    if not to_remove.issuperset(item.dependents):
        return Decision(item, Reason.UNDER_AN_ENTRY)
    if is_newer_format(item):  # asked last, because it has to read a file
        return Decision(item, Reason.NEWER_FORMAT)
    return Decision(item, reason)


def _order_of_removal(item: Item) -> tuple[bool, float, int]:
    """Leftovers first, then the least recently used, and an entry before what it lies on."""
    return item.kind != Kind.LEFTOVER, item.last_use, item.height


def _reason_to_remove(item: Item, now: float, older_than: float, excess: int) -> Reason | None:
    if item.kind == Kind.LEFTOVER or not item.last_use:
        return Reason.LEFT_OVER
    if now - item.last_use > older_than:
        return Reason.TOO_OLD
    if excess > 0:
        return Reason.OVER_BUDGET
    return None


def _protection(item: Item, now: float, active_jobs: ActiveJobs, force: bool) -> Decision | None:
    if item.pinned:
        return Decision(item, Reason.PINNED)
    if item.busy:
        return Decision(item, Reason.BEING_BUILT)
    for lease in item.leases:
        if lease_holds(lease, now, active_jobs):
            return Decision(item, Reason.LEASED, f"leased to job {lease.job} on {lease.cluster}")
    if now - item.last_use < HOUR and item.kind != Kind.LEFTOVER and not force:
        return Decision(item, Reason.RECENTLY_USED)
    if item.under_a_build:
        return Decision(item, Reason.UNDER_A_BUILD)
    return None


class Budget(NamedTuple):
    older_than: float = 7 * DAY
    max_size: int | None = None
    min_free: DiskShare | None = None
    force: bool = False  # also remove what was used within the last hour


class PrunePlan(NamedTuple):
    inventories: Mapping[Part, Inventory]
    decisions: list[Decision]
    excess: int = 0  # the bytes by which the cache was over its budget
    is_out_of_reach: bool = False  # not even an empty cache would give the free space
    errors: Sequence[str] = ()  # of the parts that could not be read

    @property
    def size(self) -> int:
        return sum(inventory.size for inventory in self.inventories.values())

    @property
    def now(self) -> float:
        return min((inventory.now for inventory in self.inventories.values()), default=time.time())


def plan_prune(cache: Cache, budget: Budget, active_jobs: ActiveJobs) -> PrunePlan:
    """All the parts of a cache share one budget."""
    errors: list[str] = []
    inventories = in_each_part(cache, Inventory, errors)
    plan = PrunePlan(inventories, [], errors=errors)
    parts = {item: part for part in inventories for item in inventories[part].items.values()}
    excess = 0
    if budget.max_size is not None:
        excess = plan.size - budget.max_size
    missing_space = 0
    if budget.min_free is not None and cache.exists():
        space = cache.space()
        missing_space = budget.min_free.of(space.total) - space.free
    unpinned = sum(item.size for item in parts if not item.pinned)
    is_out_of_reach = missing_space > unpinned
    if not is_out_of_reach:
        excess = max(excess, missing_space)

    def is_newer_format(item: Item) -> bool:
        with parts[item].acting() as own:
            return _is_newer_format(own, item)

    decisions = decide(
        parts, plan.now, budget.older_than, excess, active_jobs, is_newer_format, budget.force
    )
    excess = max(excess, missing_space)
    return plan._replace(decisions=decisions, excess=excess, is_out_of_reach=is_out_of_reach)


def plan_removal(
    cache: Cache, inventory: Inventory, items: Iterable[Item], active_jobs: ActiveJobs
) -> PrunePlan:
    is_newer_format = partial(_is_newer_format, cache)
    decisions = decide_on_request(items, inventory.now, active_jobs, is_newer_format)
    return PrunePlan({Part(cache): inventory}, decisions)


def carry_out(plan: PrunePlan, active_jobs: ActiveJobs) -> tuple[list[Decision], list[str]]:
    """Remove what the plan chose. Returns the final decisions and the error messages."""
    outcomes: dict[Item, Decision] = {}
    errors = []
    for part, inventory in plan.inventories.items():
        own = [one for one in plan.decisions if inventory.items.get(one.item.name) is one.item]
        with part.acting() as cache:
            done, problems = _carry_out(cache, inventory, own, active_jobs)
        outcomes.update((decision.item, decision) for decision in done)
        errors += problems
    return [outcomes[decision.item] for decision in plan.decisions], errors


def _carry_out(
    cache: Cache, inventory: Inventory, decisions: list[Decision], active_jobs: ActiveJobs
) -> tuple[list[Decision], list[str]]:
    for trap in inventory.traps:
        clear_trap(Path(trap))
    outcomes = []
    errors = []
    gone: set[Item] = set()
    for decision in decisions:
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
    _remove_ended_leases(inventory, active_jobs)
    _remove_stale_paths(inventory)
    with suppress(OSError):  # there may be no cache, or a user has closed a directory of theirs
        events.expire(cache)
        expire_manifests(cache, inventory.now)
        expire_patches(cache, inventory.now, {pin.key for pin in inventory.pins})
    return outcomes, errors


def _is_newer_format(cache: Cache, item: Item) -> bool:
    if item.kind not in SQUASHFS_KINDS:
        return False
    if item.replaced_key:
        return has_newer_format(Slot(item.replaced_key, Path(item.files[0])))
    # An image's first file is its manifest, whose first bytes usually show the format. Reading them
    # is several times cheaper than opening the image too.
    with suppress(OSError, IndexError):
        descriptor = os.open(item.files[0], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _START_OF_OUR_MANIFESTS.match(os.read(descriptor, 32)):
                return False
        finally:
            os.close(descriptor)
    return has_newer_format(cache.slot(item.name))


def _remove(cache: Cache, item: Item, reason: Reason) -> bool:
    """False if the item has changed or been used since the inventory."""
    if item.replaced_key:
        return _remove_replaced(cache, item)
    if item.kind not in SLOT_KINDS:  # no caller is handed these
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
            and not _has_new_lease(cache, item)
        )

    if has_image and not take(cache, slot, still_unused):
        return False
    if item.kind == Kind.IMAGE:
        keep_manifest(cache, item.name)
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


def _remove_replaced(cache: Cache, item: Item) -> bool:
    link = Path(item.files[0])
    mark = cache.mark(link.name)
    if not take(cache, Slot(link.name, link), lambda: modified(mark) in (item.mark_time, 0)):
        return False
    remove(mark)
    return True


def _has_new_lease(cache: Cache, item: Item) -> bool:
    """A job does not rewrite a fresh mark, so a new lease may be the only sign of its use."""
    if abs(time.time() - item.mark_time) > HOUR:
        return False
    names = {item.name, key_of(item.name)}  # the hook leases a layered entry under its own name
    leases = [path for name in names for path in cache.area(Area.MARKS).glob(f"{name}.lease.*")]
    return not {lease.path for lease in item.leases}.issuperset(map(str, leases))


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
