"""`show`, `diff`, `explain` and `stats`."""

import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Annotated, Unpack

import typer

from fatsqsh.bake.read_request import request_from
from fatsqsh.cache.events import KEPT_DAYS
from fatsqsh.cache.layout import Kind
from fatsqsh.cli.console import say
from fatsqsh.cli.parameters import (
    Format,
    Key,
    Strict,
    TableFormat,
    format_option,
    open_cache,
    switch,
)
from fatsqsh.cli.tables import Row, print_json, print_table, printable
from fatsqsh.core.errors import UsageError
from fatsqsh.core.manifest import LayerUse, TarballValidators
from fatsqsh.core.options import (
    CacheOptions,
    Option,
    RequestOptions,
    Seconds,
    Text,
    duration,
    one_of,
)
from fatsqsh.core.records import JsonObject
from fatsqsh.core.units import HOUR, show_duration, show_size, show_some, show_time
from fatsqsh.core.values import read_options
from fatsqsh.ops.describing import (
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
from fatsqsh.ops.explain import SOURCE_CONTENT, Explanation, explain
from fatsqsh.ops.jobs import describe_job, read_patch, uses_by_job
from fatsqsh.ops.names import parts_with
from fatsqsh.ops.statistics import METHOD, Statistics, Totals, gather

ShowFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON, Format.REQUIREMENTS)]
StatsFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON, Format.PROMETHEUS)]
_MOST_FILES_SHOWN = 20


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
            sys.stdout.buffer.write(read_patch(own, description.key, description.revision))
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


def explain_command(
    output: TableFormat = Format.TABLE, strict: Strict = False, **options: Unpack[RequestOptions]
) -> int:
    """Say why a request misses.

    It names the input in which the nearest image differs, or says that the
    image was pruned, is being built or failed to build.

    Example:
      fatsqsh explain --base base.sqsh --tarball "$URL" --recipe recipe.toml
    """
    values = read_options(RequestOptions, options)
    cache = open_cache(options)
    explanation = explain(request_from(values), cache)
    if explanation.is_nearest_live and values.live is None and values.source:
        say("fatsqsh: explaining the live checkout of `run` and `srun`; --no-live is for `build`")
        values.live = values.layered = True
        explanation = explain(request_from(values), cache)
    if output is Format.JSON:
        _print_explanation_json(explanation)
    else:
        _print_explanation(explanation)
    return 0


def _print_explanation_json(explanation: Explanation) -> None:
    key, state, findings, nearest, _ = explanation
    listed = [
        {"state": finding.state, "text": finding.text, "time": show_time(finding.time)}
        for finding in findings
    ]
    other = None
    if nearest:
        differences = [difference._asdict() for difference in nearest.differences]
        other = {"key": nearest.key, "differences": differences, "files": nearest.files}
    print_json({"key": key, "state": state, "findings": listed, "nearest": other})


def _print_explanation(explanation: Explanation) -> None:
    key, _, findings, nearest, now = explanation
    print(f"The key is {key}.")
    for finding in findings:
        when = ""
        if finding.time:
            when = f" ({show_time(finding.time)}, {show_duration(now - finding.time)} ago)"
        print(f"- {printable(finding.text)}{when}")
    if not findings:
        print("- there is no such image, and no record of one")
    if nearest:
        print(f"\nThe nearest image is {nearest.key}:")
        rows = [difference.shown() for difference in nearest.differences]
        rows = [row for row in rows if row[0] != SOURCE_CONTENT or nearest.files is None]
        print_table(("INPUT", "THAT IMAGE", "THIS REQUEST"), rows)
        if nearest.files:
            print(printable(f"Files that differ: {show_some(nearest.files, _MOST_FILES_SHOWN)}"))


class StatsOptions(CacheOptions, total=False):
    since: Annotated[Seconds, duration("Options", f"How far back (at most {KEPT_DAYS}d).")]
    by: Annotated[
        Text,
        Option("Options", "user|project", "Show whose the space is.", one_of(("user", "project"))),
    ]


def stats_command(output: StatsFormat = Format.TABLE, **options: Unpack[StatsOptions]) -> int:
    """Count hits, misses and fallbacks, and the time saved.

    It also shows the disk space in use.

    Example:
      fatsqsh stats --since 7d
      fatsqsh stats --format prometheus > fatsqsh.prom
    """
    values = read_options(StatsOptions, options)
    statistics = gather(open_cache(options), values.since)
    window, totals, disk, replaced_size, by_user, by_project, usage, imports = statistics
    if output is Format.JSON:
        print_json(
            {
                "window_seconds": window,
                **totals._asdict(),
                "layer_reuse": totals.layer_reuse,
                "method": METHOD,
                "disk": disk,
                "replaced_size": replaced_size,
                "by_user": by_user,
                "by_project": by_project,
                "imports": imports,
                **usage._asdict(),
            }
        )
    elif output is Format.PROMETHEUS:
        _print_metrics(totals, disk, window)
        _gauge("replaced_bytes", "The part of the images that was replaced.", replaced_size)
        _gauge("total_bytes", "Disk space of the whole cache, as du counts.", usage.total)
        _gauge("shared_bytes", "Space that sharing saves.", usage.saved_by_sharing)
        _labelled_gauge("user_bytes", "Size of what each user made.", "user", by_user)
        _labelled_gauge("project_bytes", "Size of each project's files.", "project", by_project)
        _labelled_gauge("import_bytes", "Size of each imported image.", "image", imports)
    elif values.by:
        sizes = by_user if values.by == "user" else by_project
        rows = [(name, show_size(size)) for name, size in sizes.items()]
        rows.append(("all", show_size(sum(sizes.values()))))
        print_table((values.by.upper(), "SIZE"), rows, right=("SIZE",))
    else:
        _print_statistics(statistics)
    return 0


def _print_statistics(statistics: Statistics) -> None:
    window, totals, disk, replaced_size, _, _, usage, imports = statistics
    rows = [
        ("hits", str(totals.hits)),
        ("misses", str(totals.misses)),
        ("builds", str(totals.builds)),
        ("layers reused", _layer_reuse(totals)),
        ("fallbacks", str(sum(totals.fallbacks.values()))),
        *((f"  {cause}", str(count)) for cause, count in totals.fallbacks.items()),
        ("images pruned", str(totals.pruned)),
        ("install time saved", show_duration(totals.seconds_saved)),
        ("GPU-hours saved", f"{totals.gpu_hours_saved:.2f}"),
    ]
    print_table((f"LAST {show_duration(window)}", "TOTAL"), rows, right=("TOTAL",))
    print()
    sizes = []
    for kind, size in disk.items():
        sizes.append((Kind(kind).noun, show_size(size)))
        if kind == Kind.BASE:
            sizes += [(f"  {image}", show_size(imports[image])) for image in imports]
    if replaced_size:
        sizes.insert(1, ("  of it replaced", show_size(replaced_size)))
    sizes.append(("other", show_size(max(0, usage.total - sum(disk.values())))))
    sizes.append(("all", show_size(usage.total)))
    sizes.append(("saved by sharing", show_size(usage.saved_by_sharing)))
    print_table(("DISK", "SIZE"), sizes, right=("SIZE",))
    print()
    print(textwrap.fill(METHOD, 79))


def _layer_reuse(totals: Totals) -> str:
    if totals.layer_reuse is None:
        return "-"
    layers = totals.layers_built + totals.layers_reused
    return f"{totals.layers_reused} of {layers} ({totals.layer_reuse:.0%})"


def _print_metrics(totals: Totals, disk: Mapping[str, int], window: float) -> None:
    """The metrics are gauges, not counters, because they drop as old events leave the window."""
    gpu_seconds = round(totals.gpu_hours_saved * HOUR)
    _gauge("window_seconds", "How far back the other figures count.", window)
    _gauge("hits", "Requests that found their image.", totals.hits)
    _gauge("misses", "Lookups that did not.", totals.misses)
    _gauge("builds", "Images built.", totals.builds)
    _gauge("layers_built", "Layers that builds had to make.", totals.layers_built)
    _gauge("layers_reused", "Layers that builds found in the cache.", totals.layers_reused)
    _labelled_gauge("fallbacks", "Requests that got the base image.", "cause", totals.fallbacks)
    _gauge("pruned_images", "Images removed.", totals.pruned)
    _gauge("saved_install_seconds", "Install time that hits saved.", totals.seconds_saved)
    _gauge("saved_gpu_seconds", "The same, times each job's GPUs.", gpu_seconds)
    _labelled_gauge("disk_bytes", "Size of the cache now.", "kind", disk)


def _gauge(name: str, meaning: str, value: float) -> None:
    _print_metric_header(name, meaning)
    print(f"fatsqsh_{name} {value}")


def _labelled_gauge(name: str, meaning: str, label: str, values: Mapping[str, int]) -> None:
    _print_metric_header(name, meaning)
    for text, value in values.items():
        print(
            f"fatsqsh_{name}{{{label}={json.dumps(printable(text), ensure_ascii=False)}}} {value}"
        )


def _print_metric_header(name: str, meaning: str) -> None:
    print(f"# HELP fatsqsh_{name} {meaning}")
    print(f"# TYPE fatsqsh_{name} gauge")
