"""`show` and `diff`."""

import sys
from collections.abc import Sequence
from typing import Annotated, Unpack

import typer

from fatsqsh.cli.console import say
from fatsqsh.cli.parameters import (
    Format,
    Key,
    TableFormat,
    format_option,
    open_cache,
    switch,
)
from fatsqsh.cli.tables import Row, print_json, print_table, printable
from fatsqsh.core.errors import UsageError
from fatsqsh.core.manifest import LayerUse, TarballValidators
from fatsqsh.core.options import CacheOptions
from fatsqsh.core.records import JsonObject
from fatsqsh.core.units import show_size
from fatsqsh.ops.describing import (
    INSTRUCTIONS,
    Description,
    Difference,
    Log,
    compare_images,
    describe,
    exact_requirements,
    flatten,
    read_log,
    show,
)
from fatsqsh.ops.jobs import describe_job, read_patch, uses_by_job
from fatsqsh.ops.names import parts_with

ShowFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON, Format.REQUIREMENTS)]


def show_command(
    key: Annotated[str, typer.Argument(metavar="[KEY]", help="A unique prefix is enough.")] = "",
    job: Annotated[str, typer.Option(metavar="ID", help="What this Slurm job had.")] = "",
    patch: Annotated[bool, typer.Option("--patch", help="Print the uncommitted changes.")] = False,
    log: Annotated[bool, switch("log", "Print the last build's log, even if it failed.")] = False,
    output: ShowFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Show what went into an image, or into a job.

    That is its inputs, git commit, digests, step times and packages.

    Example:
      fatsqsh show 3f9c
      fatsqsh show 3f9c --log
      fatsqsh show 3f9c --format requirements > pinned.txt
      fatsqsh show --job 4711 --patch | git apply
    """
    if bool(key) == bool(job):
        raise UsageError("give either a key or --job; see `fatsqsh show --help`")
    cache = open_cache(options)
    use = None
    if job:
        part, uses = uses_by_job(cache, job)
        use = uses[-1]
        key = use.key
        if len({(one.key, one.revision) for one in uses}) > 1:
            say(f"fatsqsh: this is the last that job {job} ran; `list --job` shows the others")
    else:
        part = parts_with(cache, key)[0]
    if log:
        with part.acting() as own:
            text = read_log(own, key)
        _print_log(text, output)
        return 0
    with part.acting() as own:
        description = describe_job(own, use) if use else describe(own, key)
        if patch:
            changes = read_patch(own, description.key, description.revision)
            if remark := changes.partition(b"diff --git ")[0].strip():
                say(printable(f"fatsqsh: {remark.decode(errors='replace')}"))
            sys.stdout.buffer.write(changes)
            return 0
    return _show(description, output)


def _show(description: Description, output: Format) -> int:
    if output is Format.REQUIREMENTS:
        print("\n".join(exact_requirements(description)))
        return 0
    if description.is_gone:
        say(f"fatsqsh: the image of {description.key} is gone; this is what is known of it")
    elif not description.stored:
        path = description.image.with_suffix(".json")
        say(f"fatsqsh: {path} is gone or cannot be read; the image works without it")
    if output is Format.JSON:
        print_json(description.as_json())
    else:
        _print_description(description)
    return int(description.is_gone)


def _print_log(log: Log, output: Format) -> None:
    if output is Format.JSON:
        print_json({"key": log.key, "path": str(log.path), "log": log.text})
    else:
        print(log.text, end="")


def _print_description(description: Description) -> None:
    facts = _summary_fields(description).items()
    print_table(("", ""), [(name, show(value)) for name, value in facts if value is not None])
    manifest = description.manifest
    if manifest.steps:
        print()
        steps = [(name, f"{seconds:.1f}") for name, seconds in manifest.steps.items()]
        print_table(("STEP", "SECONDS"), steps, right=("SECONDS",))
    if manifest.layers:
        print()
        layers = [(layer.step, layer.name, _reused_or_built(layer)) for layer in manifest.layers]
        print_table(("LAYER OF", "NAME", "WAS"), layers)
    if manifest.replaced:
        print()
        replaced = [(one.name, one.old, one.new) for one in manifest.replaced]
        print_table(("REPLACED", "IN THE BASE", "IN THE IMAGE"), replaced)
    if manifest.packages:
        print()
        packages = [(name, show(version)) for name, version in manifest.packages.items()]
        print_table(("PACKAGE", "VERSION"), packages)


def _reused_or_built(layer: LayerUse) -> str:
    if layer.reused:
        return "reused"
    return "built"


def _summary_fields(description: Description) -> JsonObject:
    manifest = description.manifest
    tarball = manifest.validators.tarball or TarballValidators()
    layer = None
    if manifest.layer:
        layer = f"{manifest.layer.name} ({_reused_or_built(manifest.layer)})"
    return {
        "key": description.key,
        "image": str(description.image),
        "size": show_size(description.size),
        **flatten(manifest.inputs or {}),
        INSTRUCTIONS: None,  # too long for a cell
        "commit": (description.revision and description.revision.summary()) or None,
        "base digest": manifest.validators.base,
        "tarball sha256": manifest.tarball_sha256,
        "tarball etag": tarball.etag,
        "built": manifest.built,
        "owner": manifest.owner,
        "host": manifest.host,
        "job": manifest.job,
        "runtime": manifest.runtime,
        "method": manifest.method,
        "method-reason": manifest.method_reason,
        "layer": layer,
        "seconds": manifest.seconds,
        "fatsqsh": manifest.fatsqsh,
    }


def diff_command(
    old: Key, new: Key, output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]
) -> int:
    """Compare the inputs and packages of two images.

    The first key is the old image, and the second the new one.

    Example:
      fatsqsh diff 3f9c 81d0
    """
    comparison = compare_images(open_cache(options), old, new)
    if output is Format.JSON:
        print_json(
            {
                "old": comparison.old,
                "new": comparison.new,
                "inputs": [difference._asdict() for difference in comparison.inputs],
                "packages": [difference._asdict() for difference in comparison.packages],
            }
        )
        return 0
    keys = (comparison.old, comparison.new)
    _print_differences("input", keys, comparison.inputs)
    print()
    _print_differences("package", keys, comparison.packages)
    return 0


def _print_differences(noun: str, keys: Row, differences: Sequence[Difference]) -> None:
    if differences:
        print_table((noun.upper(), *keys), [difference.shown() for difference in differences])
    else:
        print(f"The {noun}s are the same.")
