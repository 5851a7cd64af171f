"""Remove what has not been used for a while, then the least recently used
until the cache is within its budget. It spares what is pinned, being built,
leased to a Slurm job, or used within the hour.

Example:
  fatsqsh prune --cache-dir /scratch/fat --older-than 7d --max-size 2T --dry-run
"""

import gc
from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import WORK_DIR, cache_from
from fatsqsh.cli.console import say
from fatsqsh.cli.options import Option
from fatsqsh.ops.pruning import Budget, Outcome, parse_free_space, prune
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import (
    parse_duration,
    parse_size,
    show_duration,
    show_size,
    show_time,
)

OPTIONS = (
    *tables.OPTIONS,
    Option("older-than", "TIME", "remove what has been unused for longer (7d)", parse_duration),
    Option("max-size", "SIZE", "keep the cache within this size", parse_size),
    Option("min-free", "SIZE|N%", "keep this much of the file system free", parse_free_space),
    Option("dry-run", "", "print the plan and remove nothing"),
    Option("quiet", "", "print nothing unless something is wrong"),
    WORK_DIR,
)


def run(arguments: Namespace) -> int:
    gc.disable()  # the inventory is many objects, and none of them is garbage
    cache = cache_from(arguments)
    budget = Budget(max_size=arguments.max_size, min_free=arguments.min_free)
    if arguments.older_than is not None:
        budget = budget._replace(older_than=arguments.older_than)
    report = prune(cache, budget, arguments.dry_run, arguments.work_dir)
    if arguments.format == "json":
        tables.print_json(
            {
                "removed": [_as_json(outcome) for outcome in report.removed],
                "spared": [_as_json(outcome) for outcome in report.spared],
                "dry_run": report.dry_run,
                "freed": report.freed,
                "size": report.size,
                "over_budget": report.over_budget,
                "errors": report.errors,
            }
        )
    elif not arguments.quiet:
        verb = "would remove" if arguments.dry_run else "removed"
        rows = [_as_row(outcome, verb, report.now) for outcome in report.outcomes]
        tables.print_table(
            ("ACTION", "KIND", "NAME", "SIZE", "UNUSED", "WHY"), rows, right=("SIZE", "UNUSED")
        )
        print(
            f"{verb.capitalize()} {tables.counted(len(report.removed), 'item')}, {show_size(report.freed)}; {show_size(report.size)} left."
        )
    for error in report.errors:
        say(f"fatsqsh: {error}; check the cache directory's modes")
    if report.over_budget:
        say(
            f"fatsqsh: {cache.directory} is still {show_size(report.over_budget)} over its budget; the rest is spared"
        )
    return int(bool(report.errors))


def _as_row(outcome: Outcome, verb: str, now: float) -> tuple[str, ...]:
    action = verb if outcome.removed else "spared"
    unused = show_duration(now - outcome.last_use) if outcome.last_use else "-"
    return action, outcome.kind, outcome.name, show_size(outcome.size), unused, outcome.explanation


def _as_json(outcome: Outcome) -> JsonObject:
    return {
        "kind": outcome.kind,
        "name": outcome.name,
        "size": outcome.size,
        "last_use": show_time(outcome.last_use),
        "reason": outcome.explanation,
    }
