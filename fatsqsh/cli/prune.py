"""Remove what has not been used for a while, then the least recently used
until the cache is within its budget. It spares what is pinned, being built,
leased to a Slurm job, or used within the hour.

Example:
  fatsqsh prune --cache-dir /scratch/fat --older-than 7d --max-size 2T --dry-run
"""

import gc
import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fatsqsh.cache.policy import Decision
from fatsqsh.cache.prune import Budget, carry_out, plan
from fatsqsh.cli import tables
from fatsqsh.cli.asking import WORK_DIR, cache_from
from fatsqsh.cli.console import say
from fatsqsh.cli.options import Option
from fatsqsh.support.units import (
    DAY,
    parse_duration,
    parse_size,
    show_duration,
    show_size,
    show_time,
)


def _free_space(text: str) -> Callable[[int], int]:
    if match := re.fullmatch(r"(100|[0-9]{1,2}(?:\.[0-9]+)?) ?%", text.strip()):
        return lambda total: int(total * float(match[1]) / 100)
    size = parse_size(text)
    return lambda total: size


OPTIONS = (
    *tables.OPTIONS,
    Option("older-than", "TIME", "remove what has been unused for longer (7d)", parse_duration),
    Option("max-size", "SIZE", "keep the cache within this size", parse_size),
    Option("min-free", "SIZE|N%", "keep this much of the file system free", _free_space),
    Option("dry-run", "", "print the plan and remove nothing"),
    Option("quiet", "", "print nothing unless something is wrong"),
    WORK_DIR,
)


def run(arguments: Namespace) -> int:
    gc.disable()  # the inventory is many objects, and none of them is garbage
    cache = cache_from(arguments)
    older_than = 7 * DAY if arguments.older_than is None else arguments.older_than
    planned = plan(cache, Budget(older_than, arguments.max_size, arguments.min_free), _active_jobs)
    decisions, now = planned.decisions, planned.inventory.now
    errors: list[str] = []
    if not arguments.dry_run:
        from fatsqsh.runtime.workdir import sweep

        decisions, errors = carry_out(cache, planned, _active_jobs)
        sweep(arguments.work_dir)
    removed = [decision for decision in decisions if decision.remove]
    freed = sum(decision.item.size for decision in removed)
    size = sum(item.size for item in planned.inventory.items.values()) - freed
    over = max(0, planned.excess - freed)
    if arguments.format == "json":
        lists = {
            "removed": removed,
            "spared": [decision for decision in decisions if not decision.remove],
        }
        totals = {
            "dry_run": arguments.dry_run,
            "freed": freed,
            "size": size,
            "over_budget": over,
            "errors": errors,
        }
        tables.print_json(
            {name: list(map(_as_json, part)) for name, part in lists.items()} | totals
        )
    elif not arguments.quiet:
        verb = "would remove" if arguments.dry_run else "removed"
        rows = [_as_row(decision, verb, now) for decision in decisions]
        tables.print_table(
            ("ACTION", "KIND", "NAME", "SIZE", "UNUSED", "WHY"), rows, right=("SIZE", "UNUSED")
        )
        print(
            f"{verb.capitalize()} {tables.counted(len(removed), 'item')}, {show_size(freed)}; {show_size(size)} left."
        )
    for error in errors:
        say(f"fatsqsh: {error}; check the cache directory's modes")
    if over:
        say(
            f"fatsqsh: {cache.directory} is still {show_size(over)} over its budget; the rest is spared"
        )
    return int(bool(errors))


def _active_jobs(cluster: str) -> set[str] | None:
    from fatsqsh.slurm.control import active_jobs

    return active_jobs(cluster)


def _as_row(decision: Decision, verb: str, now: float) -> tuple[str, ...]:
    item, remove, reason = decision
    unused = show_duration(now - item.last_use) if item.last_use else "-"
    return verb if remove else "spared", item.kind, item.name, show_size(item.size), unused, reason


def _as_json(decision: Decision) -> dict[str, Any]:
    item = decision.item
    last_use = show_time(item.last_use)
    return {
        "kind": item.kind,
        "name": item.name,
        "size": item.size,
        "last_use": last_use,
        "reason": decision.reason,
    }
