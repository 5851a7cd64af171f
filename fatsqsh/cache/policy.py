"""Decides what prune removes. It touches no file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fatsqsh.cache.inventory import Item, Lease
from fatsqsh.support.units import DAY, HOUR

# The ids of a cluster's pending and running jobs, or None where that cluster cannot be asked.
ActiveJobs = Callable[[str], set[str] | None]

UNCHECKED_LEASE = 30 * DAY


class Decision(NamedTuple):
    item: Item
    remove: bool
    reason: str


def lease_holds(lease: Lease, now: float, active_jobs: ActiveJobs) -> bool:
    jobs = active_jobs(lease.cluster)
    return now - lease.time < UNCHECKED_LEASE if jobs is None else lease.job in jobs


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
    for item in sorted(items, key=lambda item: (item.kind != "leftover", item.last_use)):
        if item.kind == "leftover" or not item.last_use:
            reason = "left over"
        elif now - item.last_use > older_than:
            reason = "too old"
        elif excess > 0:
            reason = "over the budget"
        else:
            break
        spared = _protection(item, now, active_jobs) or (
            "newer format" if is_newer_format(item) else ""
        )
        decisions.append(Decision(item, not spared, spared or reason))
        excess -= 0 if spared else item.size
    return decisions


def _protection(item: Item, now: float, active_jobs: ActiveJobs) -> str:
    if item.pinned:
        return "pinned"
    if item.busy:
        return "being built"
    for lease in item.leases:
        if lease_holds(lease, now, active_jobs):
            return f"leased to job {lease.job} on {lease.cluster}"
    return "used within the hour" if item.kind != "leftover" and now - item.last_use < HOUR else ""
