"""Adds up the recorded events. It touches no file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from fatsqsh.support.units import HOUR

METHOD = (
    "A hit saves what the image's download and install took when it was built, less the time that the caller waited "
    "for a builder. A Slurm job counts once for a key. GPU-hours are those seconds times the job's GPUs; a hit outside "
    "a job has none, and one by `submit` saves nothing."
)


class Totals(NamedTuple):
    hits: int
    misses: int
    builds: int
    fallbacks: dict[str, int]  # by cause
    pruned: int
    seconds_saved: float
    gpu_hours_saved: float


def add_up(events: Iterable[dict[str, Any]]) -> Totals:
    counts: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    built: set[object] = set()  # a builder job and its submitter both record the build
    served: set[object] = set()
    seconds = gpu_seconds = 0.0
    for number, event in enumerate(events):
        kind = event["event"]
        counts[kind] += 1
        if kind == "fallback":
            causes[str(event.get("cause"))] += 1
        elif kind == "built":
            built.add((event["key"], str(event.get("image", number))))
        caller = (event["key"], str(event["job"])) if "job" in event else None
        if kind in ("hit", "built") and caller not in served:
            served |= {caller} if caller else set()
            seconds += _number(event, "saved")
            gpu_seconds += _number(event, "saved") * _number(event, "gpus")
    return Totals(
        counts["hit"],
        counts["miss"],
        len(built),
        dict(causes.most_common()),
        counts["pruned"],
        round(seconds, 1),
        round(gpu_seconds / HOUR, 4),
    )


def _number(event: dict[str, Any], name: str) -> float:
    value = event.get(name)
    return value if isinstance(value, int | float) else 0
