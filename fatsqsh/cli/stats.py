"""Count hits, misses, builds and fallbacks, the time saved and the disk used.

Example:
  fatsqsh stats --since 7d
  fatsqsh stats --format prometheus > fatsqsh.prom
"""

import json
import textwrap
from argparse import Namespace

from fatsqsh.cache import events
from fatsqsh.cli import tables
from fatsqsh.cli.asking import CACHE, cache_from
from fatsqsh.cli.options import Option, output_format
from fatsqsh.ops.statistics import METHOD, Totals, gather
from fatsqsh.support.units import HOUR, parse_duration, show_duration, show_size

OPTIONS = (
    *CACHE,
    output_format("table", "json", "prometheus"),
    Option(
        "since",
        "TIME",
        f"how far back to count ({events.KEPT_DAYS}d, which is all that is kept)",
        parse_duration,
    ),
)


def run(arguments: Namespace) -> int:
    window, totals, disk = gather(cache_from(arguments), arguments.since)
    if arguments.format == "json":
        tables.print_json(
            {"window_seconds": window, **totals._asdict(), "method": METHOD, "disk": disk}
        )
    elif arguments.format == "prometheus":
        _print_metrics(totals, disk, window)
    else:
        _print_tables(totals, disk, window)
    return 0


def _print_tables(totals: Totals, disk: dict[str, int], window: float) -> None:
    rows = [
        *((name, str(getattr(totals, name))) for name in ("hits", "misses", "builds")),
        ("fallbacks", str(sum(totals.fallbacks.values()))),
        *((f"  {cause}", str(count)) for cause, count in totals.fallbacks.items()),
        ("images pruned", str(totals.pruned)),
        ("install time saved", show_duration(totals.seconds_saved)),
        ("GPU-hours saved", f"{totals.gpu_hours_saved:.2f}"),
    ]
    tables.print_table((f"LAST {show_duration(window)}", "TOTAL"), rows, right=("TOTAL",))
    print()
    sizes = [(kind, show_size(size)) for kind, size in (disk | {"all": sum(disk.values())}).items()]
    tables.print_table(("DISK", "SIZE"), sizes, right=("SIZE",))
    print("\n" + textwrap.fill(METHOD, 79))


def _print_metrics(totals: Totals, disk: dict[str, int], window: float) -> None:
    """Gauges, not counters: old events leave the window."""

    def gauge(name: str, text: str, values: float | dict[str, int], label: str = "") -> None:
        print(f"# HELP fatsqsh_{name} {text}\n# TYPE fatsqsh_{name} gauge")
        for key, value in values.items() if isinstance(values, dict) else [("", values)]:
            print(f"fatsqsh_{name}{f'{{{label}={json.dumps(key)}}}' if label else ''} {value}")

    gauge("window_seconds", "How far back the other figures count.", window)
    gauge("hits", "Requests that found their image.", totals.hits)
    gauge("misses", "Lookups that did not.", totals.misses)
    gauge("builds", "Images built.", totals.builds)
    gauge("fallbacks", "Requests that got the base image.", totals.fallbacks, "cause")
    gauge("pruned_images", "Images removed.", totals.pruned)
    gauge("saved_install_seconds", "Install time that hits saved.", totals.seconds_saved)
    gauge(
        "saved_gpu_seconds",
        "The same, times each job's GPUs.",
        round(totals.gpu_hours_saved * HOUR),
    )
    gauge("disk_bytes", "Size of the cache now.", disk, "kind")
