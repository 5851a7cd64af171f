"""`fatsqsh prune`"""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Unpack

from fatsqsh import api
from fatsqsh.cache.layout import SLOT_KINDS
from fatsqsh.cli.console import say
from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.outcomes import fields_of, noun_of, short_name, sum_up
from fatsqsh.cli.parameters import Format, TableFormat, switch
from fatsqsh.cli.tables import Row, counted, print_json, print_table
from fatsqsh.ops.prune_options import PruneOptions
from fatsqsh.ops.pruning import Outcome, PruneReport, Reason
from fatsqsh.support import context
from fatsqsh.support.units import show_duration, show_size


def command(
    output: TableFormat = Format.TABLE,
    quiet: Annotated[bool, switch("quiet", "Print nothing unless something is wrong.")] = False,
    **options: Unpack[PruneOptions],
) -> int:
    """Remove what is old or over the budget.

    The least recently used goes first. It spares what is pinned, being built,
    leased to a Slurm job, or (without --force) used within the hour.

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
        if any(outcome.reason is Reason.RECENTLY_USED for outcome in report.spared):
            say("fatsqsh: --force also removes what was used within the hour")
    return int(bool(report.errors))


def _print_fields(report: PruneReport) -> None:
    print_json(
        {
            "removed": [fields_of(outcome) for outcome in report.removed],
            "spared": [fields_of(outcome) for outcome in report.spared],
            "dry_run": report.dry_run,
            "freed": report.freed,
            "size": report.size,
            "over_budget": report.over_budget,
            "errors": report.errors,
        }
    )


def _print_outcomes(report: PruneReport) -> None:
    verb = "removed"
    if report.dry_run:
        verb = "would remove"
    shown = [outcome for outcome in report.removed if outcome.kind in SLOT_KINDS]
    rows = [_row(outcome, report.now) for outcome in shown]
    rows += _summed_rows([outcome for outcome in report.removed if outcome.kind not in SLOT_KINDS])
    rows = [(verb, *row) for row in rows]
    print_table(("ACTION", "KIND", "NAME", "SIZE", "UNUSED", "WHY"), rows, right=("SIZE", "UNUSED"))
    items = counted(len(report.removed), "item")
    print(f"{verb.capitalize()} {items}, {show_size(report.freed)}; {show_size(report.size)} left.")
    for reason, outcomes in _grouped(report.spared, lambda outcome: outcome.reason).items():
        print(f"Spared {sum_up(outcomes)}: {reason}.")


def _row(outcome: Outcome, now: float) -> Row:
    unused = "-"
    if outcome.last_use:
        unused = show_duration(now - outcome.last_use)
    kind = noun_of(outcome).removesuffix(" image")  # "layered" or "replaced" is enough here
    return kind, short_name(outcome), show_size(outcome.size), unused, outcome.reason


def _summed_rows(small_files: list[Outcome]) -> list[Row]:
    rows: list[Row] = []
    for noun, outcomes in _grouped(small_files, noun_of).items():
        size = show_size(sum(outcome.size for outcome in outcomes))
        reasons = ", ".join(dict.fromkeys(outcome.reason for outcome in outcomes))
        rows.append((noun, counted(len(outcomes), "file"), size, "-", reasons))
    return rows


def _grouped(outcomes: list[Outcome], by: Callable[[Outcome], str]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[by(outcome)].append(outcome)
    return groups
