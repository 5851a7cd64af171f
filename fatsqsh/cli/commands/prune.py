"""`fatsqsh prune`"""

import gc
from typing import Annotated, Unpack

from fatsqsh import api
from fatsqsh.cli.console import say
from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, TableFormat, switch
from fatsqsh.cli.tables import Row, counted, print_json, print_table
from fatsqsh.ops.prune_options import PruneOptions
from fatsqsh.ops.pruning import Outcome, PruneReport
from fatsqsh.support import context
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import show_duration, show_size, show_time


def command(
    output: TableFormat = Format.TABLE,
    quiet: Annotated[bool, switch("quiet", "Print nothing unless something is wrong.")] = False,
    **options: Unpack[PruneOptions],
) -> int:
    """Remove what is old or over the budget.

    The least recently used goes first. It spares what is pinned, being built,
    leased to a Slurm job, or used within the hour.

    Example:
      fatsqsh prune --cache-dir /scratch/fat --older-than 7d --max-size 2T
    """
    gc.disable()  # the inventory is many objects, and none of them is garbage
    cache = open_cache(options)
    report = api.prune(listener=context.listener(), **options)
    if output is Format.JSON:
        _print_fields(report)
    elif not quiet:
        _print_outcomes(report)
    for error in report.errors:
        say(f"fatsqsh: {error}; check the cache directory's modes")
    if report.over_budget:
        excess = show_size(report.over_budget)
        say(f"fatsqsh: {cache.directory} is still {excess} over its budget; the rest is spared")
    return int(bool(report.errors))


def _print_fields(report: PruneReport) -> None:
    print_json(
        {
            "removed": [_fields(outcome) for outcome in report.removed],
            "spared": [_fields(outcome) for outcome in report.spared],
            "dry_run": report.dry_run,
            "freed": report.freed,
            "size": report.size,
            "over_budget": report.over_budget,
            "errors": report.errors,
        }
    )


def _fields(outcome: Outcome) -> JsonObject:
    return {
        "kind": outcome.kind,
        "name": outcome.name,
        "size": outcome.size,
        "last_use": show_time(outcome.last_use),
        "reason": outcome.explanation,
        "replaced": outcome.replaced,
    }


def _print_outcomes(report: PruneReport) -> None:
    verb = "removed"
    if report.dry_run:
        verb = "would remove"
    rows = [_row(outcome, verb, report.now) for outcome in report.outcomes]
    print_table(("ACTION", "KIND", "NAME", "SIZE", "UNUSED", "WHY"), rows, right=("SIZE", "UNUSED"))
    items = counted(len(report.removed), "item")
    print(f"{verb.capitalize()} {items}, {show_size(report.freed)}; {show_size(report.size)} left.")


def _row(outcome: Outcome, verb: str, now: float) -> Row:
    action = "spared"
    if outcome.removed:
        action = verb
    unused = "-"
    if outcome.last_use:
        unused = show_duration(now - outcome.last_use)
    return action, outcome.kind, outcome.name, show_size(outcome.size), unused, outcome.explanation
