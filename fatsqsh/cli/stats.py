"""`fatsqsh stats`, as a table, as JSON or for Prometheus."""

import json
import textwrap
from collections.abc import Mapping
from typing import Annotated, Unpack

from fatsqsh.cache.events import KEPT_DAYS
from fatsqsh.cache.layout import Kind
from fatsqsh.cli.parameters import (
    Format,
    format_option,
    open_cache,
)
from fatsqsh.cli.tables import print_json, print_table, printable
from fatsqsh.core.options import (
    CacheOptions,
    Option,
    Seconds,
    Text,
    duration,
    one_of,
)
from fatsqsh.core.units import HOUR, show_duration, show_size
from fatsqsh.core.values import read_options
from fatsqsh.ops.statistics import METHOD, Statistics, Totals, gather

StatsFormat = Annotated[Format, format_option(Format.TABLE, Format.JSON, Format.PROMETHEUS)]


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
