"""`show`, `diff`, `explain` and `stats`."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Annotated, Unpack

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
from fatsqsh.core.manifest import LayerUse, TarballValidators
from fatsqsh.core.options import (
    CacheOptions,
    Option,
    RequestOptions,
    Seconds,
    Text,
    duration,
    one_of,
    read_options,
)
from fatsqsh.core.records import JsonObject
from fatsqsh.core.units import HOUR, show_duration, show_size, show_time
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
from fatsqsh.ops.explain import Explanation, explain
from fatsqsh.ops.statistics import METHOD, Totals, Usage, gather

ShowFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON, Format.REQUIREMENTS)]
StatsFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON, Format.PROMETHEUS)]


def show_command(
    key: Key,
    log: Annotated[bool, switch("log", "Print the last build's log, even if it failed.")] = False,
    output: ShowFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Show what went into an image.

    That is its inputs, digests, step times and packages.

    Example:
      fatsqsh show 3f9c
      fatsqsh show 3f9c --log
      fatsqsh show 3f9c --format requirements > pinned.txt
    """
    cache = open_cache(options)
    if log:
        _print_log(read_log(cache, key), output)
        return 0
    description = describe(cache, key)
    if output is Format.REQUIREMENTS:
        print("\n".join(exact_requirements(description)))
        return 0
    if description.is_gone:
        say(f"fatsqsh: the image of {description.key} is gone; this is the manifest that it had")
    if not description.stored:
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
      fatsqsh explain --base base.sqsh --tarball "$URL" --recipe fatsqsh.toml
    """
    request = request_from(read_options(RequestOptions, options))
    explanation = explain(request, open_cache(options))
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
        other = {"key": nearest.key, "differences": differences}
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
        print_table(("INPUT", "THAT IMAGE", "THIS REQUEST"), rows)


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
    window, totals, disk, replaced_size, by_user, by_project, usage = statistics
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
    elif values.by:
        sizes = by_user if values.by == "user" else by_project
        rows = [(name, show_size(size)) for name, size in sizes.items()]
        rows.append(("all", show_size(sum(sizes.values()))))
        print_table((values.by.upper(), "SIZE"), rows, right=("SIZE",))
    else:
        _print_statistics(totals, disk, replaced_size, window, usage)
    return 0


def _print_statistics(
    totals: Totals, disk: Mapping[str, int], replaced_size: int, window: float, usage: Usage
) -> None:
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
    sizes = [(Kind(kind).noun, show_size(size)) for kind, size in disk.items()]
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
