"""Prunes a cache, and reports what was removed or spared. Also declares prune's options."""

import functools
import re
from typing import Annotated, NamedTuple

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Item
from fatsqsh.cache.layout import Kind
from fatsqsh.cache.prune import Budget, Decision, FreeSpace, Reason, carry_out, plan_prune
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import user_name
from fatsqsh.core.options import (
    WORK_DIR,
    Amount,
    CacheOptions,
    Option,
    PathName,
    Seconds,
    Switch,
    duration,
    size,
)
from fatsqsh.core.units import parse_size

_TOPIC = "What to remove"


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

    @property
    def removed(self) -> list[Disposal]:
        return [outcome for outcome in self.outcomes if outcome.removed]

    @property
    def spared(self) -> list[Disposal]:
        return [outcome for outcome in self.outcomes if not outcome.removed]


def parse_free_space(text: str) -> FreeSpace:
    """A size such as `500G`, or a share such as `10%`."""
    match = re.fullmatch(r"(100|[0-9]{1,2}(?:\.[0-9]+)?) ?%", text.strip())
    if match:
        return FreeSpace(percent=float(match[1]))
    if "%" in text:
        raise UsageError(f"{text!r} is not a share of the disk; write one from 0% to 100%")
    return FreeSpace(size=parse_size(text))


def prune(
    cache: Cache, budget: Budget, dry_run: bool = False, work_dir: str | None = None
) -> PruneReport:
    """Bring the cache within `budget`, and clear what killed builds left in `work_dir`."""
    active_jobs = functools.cache(ask_slurm)  # once for each cluster, in this prune
    planned = plan_prune(cache, budget, active_jobs)
    decisions = planned.decisions
    errors: list[str] = []
    if not dry_run:
        from fatsqsh.container.workdir import sweep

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
        out_of_reach=planned.is_out_of_reach,
    )


def ask_slurm(cluster: str) -> set[str] | None:
    from fatsqsh.slurm.control import active_jobs  # only needed if there is a lease

    return active_jobs(cluster)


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
    )


class PruneOptions(CacheOptions, total=False):
    older_than: Annotated[Seconds, duration(_TOPIC, "What has been unused for longer (7d).")]
    max_size: Annotated[Amount, size(_TOPIC, "Keep the cache within this size.")]
    min_free: Annotated[
        Amount, Option(_TOPIC, "SIZE|N%", "Keep this much space free.", parse_free_space, unit="")
    ]
    force: Annotated[
        Switch, Option(_TOPIC, "", "Also what was used within the hour.", has_variable=False)
    ]
    dry_run: Annotated[Switch, Option(_TOPIC, "", "Make the plan, and remove nothing.")]
    work_dir: Annotated[
        PathName, WORK_DIR._replace(topic=_TOPIC, help="Where killed builds left their scratch.")
    ]
