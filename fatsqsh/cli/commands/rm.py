"""`fatsqsh rm`"""

import textwrap
from typing import Annotated, Unpack

import typer

from fatsqsh.cache.layout import Kind
from fatsqsh.cli.console import say
from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.outcomes import fields_of, noun_of, short_name, sum_up
from fatsqsh.cli.parameters import Format, Keys, TableFormat
from fatsqsh.cli.tables import counted, print_json, printable
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.removing import Removal, remove_keys

WithLayers = Annotated[
    bool, typer.Option("--with-layers", help="Also its layers, for when a secret was baked.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Make the plan, and remove nothing.")]


def command(
    keys: Keys,
    with_layers: WithLayers = False,
    dry_run: DryRun = False,
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Remove an image now, with its replaced copies and logs.

    It spares what is pinned, leased to a Slurm job, being built or under
    another entry, and then exits with 1.

    Example:
      fatsqsh rm 3f9c
      fatsqsh rm --with-layers 3f9c
    """
    removal = remove_keys(open_cache(options), keys, with_layers, dry_run)
    if output is Format.JSON:
        print_json(
            {
                "removed": [fields_of(outcome) for outcome in removal.removed],
                "spared": [fields_of(outcome) for outcome in removal.spared],
                "dry_run": dry_run,
                "freed": sum(outcome.size for outcome in removal.removed),
                "holders": removal.holders,
                "unknown": removal.unknown,
                "errors": removal.errors,
            }
        )
    else:
        for sentence in _sentences(removal, dry_run):
            print(textwrap.fill(printable(sentence), 79, subsequent_indent="  "))
    for error in removal.errors:
        say(f"fatsqsh: {error}; check the cache directory's modes")
    return int(bool(removal.spared))


def _sentences(removal: Removal, dry_run: bool) -> list[str]:
    verb = "Removed"
    if dry_run:
        verb = "Would remove"
    sentences = [f"{verb} nothing."]
    if removal.removed:
        sentences = [f"{verb} {sum_up(removal.removed)}."]
    for outcome in removal.spared:
        sentences.append(f"Spared {noun_of(outcome)} {short_name(outcome)}: {outcome.explanation}.")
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
