"""Prunes a cache, and reports what became of each thing that was due."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from fatsqsh.cache.layout import Cache, Kind
from fatsqsh.cache.policy import Decision, Reason
from fatsqsh.cache.prune import Budget, FreeSpace, carry_out, plan
from fatsqsh.support.units import parse_size

__all__ = ["Budget", "FreeSpace", "Outcome", "PruneReport", "Reason", "parse_free_space", "prune"]


class Outcome(NamedTuple):
    kind: Kind
    name: str
    size: int
    last_use: float  # 0 if it is not known
    removed: bool  # in a dry run: whether it would be
    reason: Reason
    explanation: str  # the reason in full, such as "leased to job 7 on alps"
    replaced: bool = False  # an image that a later build of its key replaced


class PruneReport(NamedTuple):
    """Sizes are in bytes."""

    outcomes: list[Outcome]  # in the order in which they were due
    freed: int
    size: int  # of the cache afterwards
    over_budget: int  # afterwards
    errors: list[str]
    dry_run: bool
    now: float  # by the cache's clock, like each `last_use`

    @property
    def removed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.removed]

    @property
    def spared(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.removed]


def parse_free_space(text: str) -> FreeSpace:
    """A size such as `500G`, or a share such as `10%`."""
    match = re.fullmatch(r"(100|[0-9]{1,2}(?:\.[0-9]+)?) ?%", text.strip())
    if match:
        return FreeSpace(percent=float(match[1]))
    return FreeSpace(size=parse_size(text))


def prune(
    cache: Cache, budget: Budget, dry_run: bool = False, work_dir: str | None = None
) -> PruneReport:
    """Bring the cache within `budget`, and clear what killed builds left in `work_dir`."""
    active_jobs = functools.cache(ask_slurm)  # once for each cluster, in this prune
    planned = plan(cache, budget, active_jobs)
    decisions = planned.decisions
    errors: list[str] = []
    if not dry_run:
        from fatsqsh.runtime.workdir import sweep

        decisions, errors = carry_out(cache, planned, active_jobs)
        sweep(work_dir)
    outcomes = [outcome_of(decision) for decision in decisions]
    freed = sum(outcome.size for outcome in outcomes if outcome.removed)
    return PruneReport(
        outcomes=outcomes,
        freed=freed,
        size=planned.inventory.size - freed,
        over_budget=max(0, planned.excess - freed),
        errors=errors,
        dry_run=dry_run,
        now=planned.inventory.now,
    )


def ask_slurm(cluster: str) -> set[str] | None:
    from fatsqsh.slurm.control import active_jobs  # most prunes meet no lease

    return active_jobs(cluster)


def outcome_of(decision: Decision) -> Outcome:
    item, reason, wording = decision
    explanation = wording or str(reason)
    return Outcome(
        item.kind,
        item.name,
        item.size,
        item.last_use,
        decision.remove,
        reason,
        explanation,
        replaced=bool(item.replaced_key),
    )
