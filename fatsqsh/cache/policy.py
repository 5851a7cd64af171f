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
    """What is too old, then the least recently used until `excess` bytes are gone.

    The result has what is to be removed, and what would be but for a reason to spare it.
    With `force`, a use within the hour is no such reason.
    """
    decisions = []
    going: set[Item] = set()
    for item in sorted(items, key=_order_of_removal):
        reason = _reason_to_remove(item, now, older_than, excess)
        if not reason:
            break
        spared = _protection(item, now, active_jobs, force)
        decision = spared or _unless_needed(item, reason, going, is_newer_format)
        decisions.append(decision)
        if decision.remove:
            going.add(item)
            excess -= item.size
    return decisions


def decide_on_request(
    items: Iterable[Item],
    now: float,
    active_jobs: ActiveJobs,
    is_newer_format: Callable[[Item], bool],
) -> list[Decision]:
    """Remove all of `items`, however lately they were used, but for the other reasons to spare."""
    decisions = []
    going: set[Item] = set()
    for item in sorted(items, key=lambda item: item.height):
        spared = _protection(item, now, active_jobs, force=True)
        decision = spared or _unless_needed(item, Reason.ASKED, going, is_newer_format)
        decisions.append(decision)
        if decision.remove:
            going.add(item)
    return decisions


def _unless_needed(
    item: Item, reason: Reason, going: set[Item], is_newer_format: Callable[[Item], bool]
) -> Decision:
    if not going.issuperset(item.dependents):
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
