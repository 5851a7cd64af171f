"""Prunes a cache, and reports what was removed or spared."""

import functools
import os
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Item
from fatsqsh.cache.layout import Kind
from fatsqsh.cache.parts import acting_as
from fatsqsh.cache.prune import Budget, Decision, Reason, carry_out, plan_prune
from fatsqsh.core.files import user_name
from fatsqsh.core.units import HOUR
from fatsqsh.slurm import control


class Disposal(NamedTuple):
    kind: Kind
    name: str
    size: int
    last_use: float  # 0 if it is not known
    removed: bool  # in a dry run: whether it would be
    reason: Reason
    explanation: str  # the reason in full, such as "leased to job 7 on alps"
    replaced: bool = False  # an image that a later build of its key replaced
    owner: str | None = None
    image: str | None = None  # of an import: its name in the registry


class PruneReport(NamedTuple):
    """Sizes are in bytes."""

    outcomes: list[Disposal]  # in the order in which prune considered them
    freed: int
    size: int  # of the cache afterwards
    over_budget: int  # the excess that remains
    errors: list[str]
    dry_run: bool
    now: float  # by the cache's clock, like each `last_use`
    out_of_reach: bool = False  # `min_free` was passed over, since no prune could meet it
    freed_on_node: int = 0  # in this node's node cache, which no other field counts

    @property
    def removed(self) -> list[Disposal]:
        return [outcome for outcome in self.outcomes if outcome.removed]

    @property
    def spared(self) -> list[Disposal]:
        return [outcome for outcome in self.outcomes if not outcome.removed]


def prune(
    cache: Cache,
    budget: Budget,
    dry_run: bool = False,
    work_dir: str | None = None,
    node_cache: str | None = None,
) -> PruneReport:
    """Bring the cache within `budget`, and clear this node of old trees and killed builds."""
    active_jobs = functools.cache(control.active_jobs)  # once for each cluster, in this prune
    planned = plan_prune(cache, budget, active_jobs)
    decisions = planned.decisions
    errors: list[str] = []
    if not dry_run:
        from fatsqsh.container.workdir import sweep

        decisions, errors = carry_out(planned, active_jobs)
        sweep(work_dir)
    freed_on_node = _prune_node(node_cache, budget, dry_run, errors) if node_cache else 0
    outcomes = [outcome_of(decision) for decision in decisions]
    freed = sum(outcome.size for outcome in outcomes if outcome.removed)
    return PruneReport(
        outcomes=outcomes,
        freed=freed,
        size=planned.size - freed,
        over_budget=max(0, planned.excess - freed),
        errors=[*planned.errors, *errors],
        dry_run=dry_run,
        now=planned.now,
        out_of_reach=planned.is_out_of_reach,
        freed_on_node=freed_on_node,
    )


def _prune_node(node_cache: str, budget: Budget, dry_run: bool, errors: list[str]) -> int:
    """The caller's part, or for root every user's. Returns how many bytes that frees."""
    from fatsqsh.node.directory import expire_part

    seconds = budget.older_than if budget.force else max(budget.older_than, HOUR)
    freed = 0
    for part in Path(node_cache).glob("user-*"):
        try:
            owner = part.lstat().st_uid
            if os.geteuid() in (0, owner):
                with nullcontext() if owner == os.geteuid() else acting_as(owner):
                    freed += expire_part(part, seconds, dry_run)
        except OSError as error:
            errors.append(f"cannot prune {part}: {error.strerror}")
    return freed


def owner_of(item: Item) -> str | None:
    if item.uid is None:
        return None
    return user_name(item.uid)


def outcome_of(decision: Decision) -> Disposal:
    item, reason, wording = decision
    explanation = wording or str(reason)
    return Disposal(
        item.kind,
        item.name,
        item.size,
        item.last_use,
        decision.remove,
        reason,
        explanation,
        replaced=bool(item.replaced_key),
        owner=owner_of(item),
        image=item.image_name or None,
    )
