"""`prune` and `rm`."""

import gc
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Annotated, Unpack

import typer

from fatsqsh import api
from fatsqsh.cache.layout import SLOT_KINDS, STACK_PREFIX, Kind
from fatsqsh.cache.prune import Reason
from fatsqsh.cli.console import say
from fatsqsh.cli.parameters import Format, Keys, TableFormat, open_cache, switch
from fatsqsh.cli.tables import Row, counted, print_json, print_table, printable
from fatsqsh.core import context
from fatsqsh.core.files import user_name
from fatsqsh.core.options import CacheOptions, PruneOptions
from fatsqsh.core.records import JsonObject
from fatsqsh.core.units import show_duration, show_size, show_time
from fatsqsh.ops.pruning import Disposal, PruneReport
from fatsqsh.ops.removing import Removal, remove_named

WithLayers = Annotated[
    bool, typer.Option("--with-layers", help="Also every copy, for when a secret was baked.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Make the plan, and remove nothing.")]


def prune_command(
    output: TableFormat = Format.TABLE,
    quiet: Annotated[bool, switch("quiet", "Print nothing unless something is wrong.")] = False,
    # It has no variable, because FATSQSH_STRICT is set for builds in many a CI job that prunes.
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if over the budget, or with no cache.")
    ] = False,
    **options: Unpack[PruneOptions],
) -> int:
    """Remove what is old or over the budget.

    The least recently used goes first. It spares what is pinned, being built,
    leased to a Slurm job, or (without --force) used within the hour.

    Example:
      fatsqsh prune --cache-dir /scratch/fat --older-than 7d --max-size 2T
    """
    gc.disable()  # collecting would scan the inventory's many objects and free none
    cache = open_cache(options)
    report = api.prune(listener=context.listener(), **options)
    if output is Format.JSON:
        _print_prune_json(report)
    elif not quiet:
        _print_prune_table(report)
    for error in report.errors:
        say(f"fatsqsh: {error}; check the cache directory's modes")
    if report.out_of_reach:
        problem = f"--min-free is out of reach even for an empty {cache.directory}"
        say(f"fatsqsh: {problem}, so nothing was removed for it; other data fills that disk")
    elif report.over_budget:
        excess = show_size(report.over_budget)
        say(f"fatsqsh: {cache.directory} is still {excess} over its budget; the rest is spared")
        if any(outcome.reason is Reason.RECENTLY_USED for outcome in report.spared):
            say("fatsqsh: --force also removes what was used within the hour")
    is_unmet = bool(report.over_budget) or not cache.exists()
    return int(bool(report.errors) or (strict and is_unmet))


def _print_prune_json(report: PruneReport) -> None:
    print_json(
        {
            "removed": [fields_of(outcome) for outcome in report.removed],
            "spared": [fields_of(outcome) for outcome in report.spared],
            "dry_run": report.dry_run,
            "freed": report.freed,
            "size": report.size,
            "over_budget": report.over_budget,
            "out_of_reach": report.out_of_reach,
            "freed_on_node": report.freed_on_node,
            "errors": report.errors,
        }
    )


def _print_prune_table(report: PruneReport) -> None:
    verb = "removed"
    if report.dry_run:
        verb = "would remove"

    def has_own_row(outcome: Disposal) -> bool:
        return outcome.kind in SLOT_KINDS and outcome.size > 0  # else only its marks were left

    shown = list(filter(has_own_row, report.removed))
    rows = [_removed_row(outcome, report.now) for outcome in shown]
    rows += _summed_rows([outcome for outcome in report.removed if not has_own_row(outcome)])
    rows = [(verb, *row) for row in rows]
    headings: Row = ("ACTION", "KIND", "NAME", "SIZE", "UNUSED", "WHY")
    owners = [outcome.owner or "-" for outcome in shown]
    if set(owners) - {"-", user_name(os.geteuid())}:
        headings = (*headings, "OWNER")
        rows = [(*row, owner) for row, owner in zip_longest(rows, owners, fillvalue="-")]
    print_table(headings, rows, right=("SIZE", "UNUSED"))
    items = counted(len(report.removed), "item")
    print(f"{verb.capitalize()} {items}, {show_size(report.freed)}; {show_size(report.size)} left.")
    if report.freed_on_node:
        print(f"{verb.capitalize()} {show_size(report.freed_on_node)} from the node cache.")
    for reason, outcomes in _grouped(report.spared, lambda outcome: outcome.reason).items():
        print(f"Spared {sum_up(outcomes)}: {reason}.")


def _removed_row(outcome: Disposal, now: float) -> Row:
    unused = "-"
    if outcome.last_use:
        unused = show_duration(now - outcome.last_use)
    kind = outcome.kind.noun
    return kind, short_name(outcome), show_size(outcome.size), unused, outcome.reason


def _summed_rows(small_files: list[Disposal]) -> list[Row]:
    rows: list[Row] = []
    for noun, outcomes in _grouped(small_files, noun_of).items():
        size = show_size(sum(outcome.size for outcome in outcomes))
        reasons = ", ".join(dict.fromkeys(outcome.reason for outcome in outcomes))
        rows.append((noun, counted(len(outcomes), "file"), size, "-", reasons))
    return rows


def _grouped(outcomes: list[Disposal], by: Callable[[Disposal], str]) -> dict[str, list[Disposal]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[by(outcome)].append(outcome)
    return groups


def rm_command(
    keys: Keys,
    with_layers: WithLayers = False,
    dry_run: DryRun = False,
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Remove an image or an import now, with its replaced copies and logs.

    It spares what is pinned, leased to a Slurm job, being built or under
    another entry, and then exits with 1.

    Example:
      fatsqsh rm 3f9c
      fatsqsh rm --with-layers 3f9c
      fatsqsh rm registry.example.com/pytorch:25.06
    """
    removal = remove_named(open_cache(options), keys, with_layers, dry_run)
    if output is Format.JSON:
        print_json(
            {
                "removed": [fields_of(outcome) for outcome in removal.removed],
                "spared": [fields_of(outcome) for outcome in removal.spared],
                "dry_run": dry_run,
                "freed": sum(outcome.size for outcome in removal.removed),
                "still_shared": removal.still_shared,
                "holders": list(removal.holders),
                "unknown": list(removal.unknown),
                "errors": removal.errors,
            }
        )
    else:
        for sentence in _removal_sentences(removal, dry_run):
            print(textwrap.fill(printable(sentence), 79, subsequent_indent="  "))
    images = [outcome for outcome in removal.removed if outcome.kind == Kind.IMAGE]
    for name, owner in dict.fromkeys((short_name(image), image.owner) for image in images):
        if owner not in (None, user_name(os.geteuid())):
            say(f"fatsqsh: {name} was built by {owner}")
    for error in removal.errors:
        say(f"fatsqsh: {error}; check the cache directory's modes")
    return int(bool(removal.spared or removal.holders))


def _removal_sentences(removal: Removal, dry_run: bool) -> list[str]:
    verb = "Removed"
    if dry_run:
        verb = "Would remove"
    sentences = [f"{verb} nothing."]
    if removal.removed:
        sentences = [f"{verb} {sum_up(removal.removed)}."]
    for outcome in removal.spared:
        sentences.append(f"Spared {noun_of(outcome)} {short_name(outcome)}: {outcome.explanation}.")
    if any(outcome.reason is Reason.PINNED for outcome in removal.spared):
        sentences.append("`fatsqsh unpin KEY` lifts a pin.")
    if removal.still_shared:
        size = show_size(removal.still_shared)
        sentences.append(f"Kept {size}, because other commits share those files.")
    if removal.layers_left:
        layers = counted(removal.layers_left, "layer")
        sentences.append(f"Left {layers} for later builds, until a prune.")
    if removal.holders:
        holders = " ".join(removal.holders)
        sentences.append(f"Other entries still hold the same content: {holders}")
        sentences.append("Give them to `fatsqsh rm --with-layers` too.")
    elif any(outcome.kind == Kind.LAYER for outcome in removal.spared):
        sentences.append("A spared layer still holds its content, and builds may reuse it.")
    if removal.unknown:
        unknown = " ".join(removal.unknown)
        sentences.append(f"These have no manifest, so their layers are not known: {unknown}")
    return sentences


def fields_of(outcome: Disposal) -> JsonObject:
    return {
        "kind": outcome.kind,
        "name": outcome.name,
        "size": outcome.size,
        "last_use": show_time(outcome.last_use),
        "reason": outcome.explanation,  # in full, because scripts look for a lease's job in it
        "explanation": outcome.explanation,
        "replaced": outcome.replaced,
        "owner": outcome.owner,
        "image": outcome.image,
    }


def noun_of(outcome: Disposal) -> str:
    if outcome.replaced:
        return "replaced image"
    if outcome.name.startswith(STACK_PREFIX):
        return "layered image"
    return outcome.kind.noun


def short_name(outcome: Disposal) -> str:
    """An import's name, or just the key from the item's. The JSON output has the whole name."""
    if outcome.kind in (Kind.LOG, Kind.LEFTOVER):
        return outcome.name
    if outcome.image:
        return outcome.image
    name = outcome.name.removeprefix("held/").removeprefix(STACK_PREFIX)
    return name.removeprefix(f"{outcome.kind}-")[:16]


def sum_up(outcomes: Sequence[Disposal]) -> str:
    """Such as "2 images, 40 logs (3.1 GiB)"."""
    counts = Counter(map(noun_of, outcomes))
    things = ", ".join(counted(number, noun) for noun, number in counts.items())
    return f"{things} ({show_size(sum(outcome.size for outcome in outcomes))})"
