"""Adds up the recorded events, and the disk that a cache uses."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fatsqsh.cache import events
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import Cache, Kind
from fatsqsh.support.units import DAY, HOUR

METHOD = (
    "A hit saves what the image's download and install took when it was built, less the time that "
    "the caller waited for a builder. A Slurm job counts once for a key. GPU-hours are those "
    "seconds times the job's GPUs; a hit outside a job has none, and one by `submit` saves nothing."
)


class Totals(NamedTuple):
    hits: int
    misses: int
    builds: int
    fallbacks: dict[str, int]  # by cause, the most frequent first
    pruned: int
    seconds_saved: float
    gpu_hours_saved: float
    layers_built: int = 0
    layers_reused: int = 0

    @property
    def layer_reuse(self) -> float | None:
        """The share of the builds' layers that came from the cache. None if they had none."""
        layers = self.layers_built + self.layers_reused
        if not layers:
            return None
        return round(self.layers_reused / layers, 4)


class Statistics(NamedTuple):
    window_seconds: float  # how far back the totals count
    totals: Totals
    disk: dict[str, int]  # bytes, by Kind
    replaced_size: int  # the part of the images' bytes that is in replaced ones


def gather(cache: Cache, since: float | None = None) -> Statistics:
    """The statistics of the last `since` seconds, or of all the days that are kept."""
    kept = events.KEPT_DAYS * DAY
    window = min(since or kept, kept)
    start = time.time() - window
    totals = add_up(event for event in events.read(cache) if event.time >= start)
    disk: dict[str, int] = dict.fromkeys(Kind, 0)
    inventory = Inventory(cache)
    for item in inventory.items.values():
        disk[item.kind] += item.size
    replaced_size = sum(item.size for item in inventory.replaced_images())
    return Statistics(window, totals, disk, replaced_size)


def add_up(history: Iterable[Event]) -> Totals:
    counts: Counter[EventKind] = Counter()
    causes: Counter[str] = Counter()
    # A builder job and its submitter both record the build, so builds are told apart by image.
    builds: set[tuple[str, str | int]] = set()
    removals: set[str | int] = set()  # two prunes may both record one
    layers_built = 0
    layers_reused = 0
    served_jobs: set[tuple[str, str]] = set()
    seconds = 0.0
    gpu_seconds = 0.0
    for number, event in enumerate(history):
        counts[event.event] += 1
        if event.event == EventKind.FALLBACK:
            causes[str(event.cause)] += 1
        if event.event == EventKind.BUILT:
            builds.add((event.key, event.image or number))
        if event.event == EventKind.PRUNED:
            removals.add(event.image or number)
        layers_built += event.layers_built or 0
        layers_reused += event.layers_reused or 0
        if event.event not in (EventKind.HIT, EventKind.BUILT):
            continue
        if event.job is not None:
            if (event.key, event.job) in served_jobs:
                continue
            served_jobs.add((event.key, event.job))
        saved = event.saved or 0
        seconds += saved
        gpu_seconds += saved * (event.gpus or 0)
    return Totals(
        hits=counts[EventKind.HIT],
        misses=counts[EventKind.MISS],
        builds=len(builds),
        fallbacks=dict(causes.most_common()),
        pruned=len(removals),
        seconds_saved=round(seconds, 1),
        gpu_hours_saved=round(gpu_seconds / HOUR, 4),
        layers_built=layers_built,
        layers_reused=layers_reused,
    )
