"""Adds up the recorded events, and the disk that a cache uses."""

from __future__ import annotations

import functools
import os
import re
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache import events
from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.layout import Kind, key_of
from fatsqsh.cache.parts import added, in_each_part
from fatsqsh.core.manifest import Manifest
from fatsqsh.core.units import DAY, HOUR
from fatsqsh.ops.describing import flatten
from fatsqsh.ops.pruning import owner_of

_UNKNOWN = "(unknown)"
_SHARED = "(shared)"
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


class Usage(NamedTuple):
    """In bytes, with each file counted once however many names it has."""

    total: int  # as `du` counts
    apparent_total: int  # as `du --apparent-size` counts the files
    saved_by_sharing: int  # what more it would take if each entry had its own layers


class Statistics(NamedTuple):
    window_seconds: float  # how far back the totals count
    totals: Totals
    disk: dict[str, int]  # bytes, by Kind
    replaced_size: int  # the bytes of replaced images, which `disk` includes
    by_user: dict[str, int]  # the same bytes, by who made each file; the most first
    by_project: dict[str, int]
    usage: Usage
    imports: dict[str, int]  # bytes, by the name of each imported image


def gather(cache: Cache, since: float | None = None) -> Statistics:
    """The statistics of the last `since` seconds, or of all the days that are kept."""
    kept = events.KEPT_DAYS * DAY
    window = min(since or kept, kept)
    start = time.time() - window
    nothing = Statistics(window, add_up(()), dict.fromkeys(Kind, 0), 0, {}, {}, Usage(0, 0, 0), {})
    parts = in_each_part(cache, lambda part: _statistics_of(part, start)).values()
    total = functools.reduce(added, parts, nothing)
    return total._replace(
        totals=total.totals._replace(
            fallbacks=_ranked(total.totals.fallbacks),
            seconds_saved=round(total.totals.seconds_saved, 1),
            gpu_hours_saved=round(total.totals.gpu_hours_saved, 4),
        ),
        by_user=_ranked(total.by_user),
        by_project=_ranked(total.by_project),
        imports=_ranked(total.imports),
    )


def _statistics_of(cache: Cache, start: float) -> Statistics:
    totals = add_up(event for event in events.read(cache) if event.time >= start)
    inventory = Inventory(cache)
    disk: Counter[str] = Counter()
    by_user: Counter[str] = Counter()
    imports: Counter[str] = Counter()
    for item in inventory.items.values():
        disk[item.kind] += item.size
        by_user[owner_of(item) or _UNKNOWN] += item.size
        if item.image_name:
            imports[item.image_name] += item.size
    replaced_size = sum(item.size for item in inventory.replaced_images())
    by_project = _sizes_by_project(cache, inventory)
    usage = usage_of(cache, inventory)
    return Statistics(
        0, totals, dict(disk), replaced_size, dict(by_user), dict(by_project), usage, dict(imports)
    )


def usage_of(cache: Cache, inventory: Inventory) -> Usage:
    statuses = {}
    for directory, _, files in os.walk(cache.root) if cache.exists() else ():
        for name in [".", *files]:
            with suppress(OSError):
                status = os.lstat(f"{directory}/{name}")
                statuses[status.st_ino] = status
    saved = 0
    for layer in inventory.images(Kind.LAYER):
        entries = [item for item in layer.dependents if item.kind == Kind.IMAGE]
        saved += layer.size * len(entries[1:])
    return Usage(
        total=sum(status.st_blocks * 512 for status in statuses.values()),
        apparent_total=sum(one.st_size for one in statuses.values() if stat.S_ISREG(one.st_mode)),
        saved_by_sharing=saved,
    )


def _ranked(sizes: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in Counter(sizes).most_common() if size}


def _sizes_by_project(cache: Cache, inventory: Inventory) -> Counter[str]:
    """A layer or a base belongs to the project whose entries use it, if there is only one."""
    of_key = {}
    users: defaultdict[Item, set[str]] = defaultdict(set)
    for entry in inventory.images(Kind.IMAGE):
        manifest = manifest_of(cache, entry.name)
        project = of_key[key_of(entry.name)] = project_of(manifest)
        layers = [inventory.items.get(cache.layer(use.name).name) for use in manifest.layers]
        for item in filter(None, [*entry.lower_images, *layers]):
            for used in (item, *item.lower_images):
                users[used].add(project)
    sizes: Counter[str] = Counter()
    for item in inventory.items.values():
        projects = users.get(item) or {item.image_name or of_key.get(item.key, _UNKNOWN)}
        sizes[_SHARED if len(projects) > 1 else min(projects)] += item.size
    return sizes


def project_of(manifest: Manifest) -> str:
    """The name of the source's own package, or else of its directory or archive."""
    inputs = flatten(manifest.inputs or {})
    file_name = os.path.basename(str(inputs.get("source") or inputs.get("tarball") or ""))
    without_version = re.split(r"[.?]|[-_](?:v?\d|[0-9a-f]{7})", file_name)[0]
    return manifest.project or without_version or _UNKNOWN


def add_up(history: Iterable[Event]) -> Totals:
    counts: Counter[EventKind] = Counter()
    causes: Counter[str] = Counter()
    # A builder job and its submitter both record the build, so builds are told apart by image.
    builds: set[tuple[str, str | int]] = set()
    removals: set[str | int] = set()  # two prunes may record the same removal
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
