"""Decides what prune removes. It touches no file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from fatsqsh.cache.inventory import Item, Lease
from fatsqsh.cache.layout import Kind
from fatsqsh.support.units import DAY, HOUR

# The ids of a cluster's pending and running jobs, or None where that cluster cannot be asked.
ActiveJobs = Callable[[str], set[str] | None]

# How long a lease holds when its cluster cannot be asked whether the job is still there.
UNCHECKED_LEASE = 30 * DAY


class Reason(StrEnum):
    # To remove an item:
    LEFT_OVER = "left over"
    TOO_OLD = "too old"
    OVER_BUDGET = "over the budget"
    # To spare it:
    PINNED = "pinned"
    BEING_BUILT = "being built"
    LEASED = "leased"
    RECENTLY_USED = "used within the hour"
    UNDER_AN_ENTRY = "under a layered entry"
    NEWER_FORMAT = "newer format"
    JUST_USED = "changed or used just now"
    ERROR = "error"


_REASONS_TO_REMOVE = frozenset({Reason.LEFT_OVER, Reason.TOO_OLD, Reason.OVER_BUDGET})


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
) -> list[Decision]:
    """What is too old, then the least recently used until `excess` bytes are gone.

    The result has what is to be removed, and what would be but for a reason to spare it.
    """
    decisions = []
    going: set[Item] = set()
    for item in sorted(items, key=_order_of_removal):
        reason = _reason_to_remove(item, now, older_than, excess)
        if not reason:
            break
        spared = _protection(item, now, active_jobs)
        if spared:
            decisions.append(spared)
        elif not going.issuperset(item.dependents):
            decisions.append(Decision(item, Reason.UNDER_AN_ENTRY))
        elif is_newer_format(item):  # asked last, because it has to read a file
            decisions.append(Decision(item, Reason.NEWER_FORMAT))
        else:
            decisions.append(Decision(item, reason))
            going.add(item)
            excess -= item.size
    return decisions


def _order_of_removal(item: Item) -> tuple[bool, float, bool]:
    """Leftovers first, then the least recently used, and an entry before what it lies on."""
    return item.kind != Kind.LEFTOVER, item.last_use, bool(item.dependents)


def _reason_to_remove(item: Item, now: float, older_than: float, excess: int) -> Reason | None:
    if item.kind == Kind.LEFTOVER or not item.last_use:
        return Reason.LEFT_OVER
    if now - item.last_use > older_than:
        return Reason.TOO_OLD
    if excess > 0:
        return Reason.OVER_BUDGET
    return None


def _protection(item: Item, now: float, active_jobs: ActiveJobs) -> Decision | None:
    if item.pinned:
        return Decision(item, Reason.PINNED)
    if item.busy:
        return Decision(item, Reason.BEING_BUILT)
    for lease in item.leases:
        if lease_holds(lease, now, active_jobs):
            return Decision(item, Reason.LEASED, f"leased to job {lease.job} on {lease.cluster}")
    if now - item.last_use < HOUR and item.kind != Kind.LEFTOVER:
        return Decision(item, Reason.RECENTLY_USED)
    return None
