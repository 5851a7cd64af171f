"""Lists the images in a cache, and the builds in progress."""

from __future__ import annotations

import functools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.claim import Holder
from fatsqsh.cache.inventory import Inventory, Item, Lease
from fatsqsh.cache.layout import Cache, Kind, key_of
from fatsqsh.cache.policy import ActiveJobs, lease_holds
from fatsqsh.ops.compare import flatten
from fatsqsh.ops.removing import keys_lying_on, owning_key
from fatsqsh.slurm import control
from fatsqsh.support.records import Json


class ListedImage(NamedTuple):
    key: str
    image: Path
    base: Json  # None where the manifest is gone
    tarball: Json
    source: Json  # the path that its checkout had
    size: int  # with its manifest, its log and the images that it replaced
    built: float
    last_use: float
    pinned: bool
    leases: list[Lease]  # those that still hold
    lies_on: list[str]  # of a layered entry: its layers, and its base if the cache holds that
    is_layered: bool
    profiles: Json
    query_hash: Json  # stands for the values in the tarball's query, which are masked
    frees: int  # the bytes that `rm` of its key would free
    own_layers_size: int  # of the layers that it alone lies on


class ReplacedImage(NamedTuple):
    key: str
    name: str  # as prune calls it
    size: int
    replaced: float
    leases: list[Lease]  # of the jobs that may still have it mounted


class ListedSnapshot(NamedTuple):
    key: str
    path: Path
    size: int
    last_use: float
    leases: list[Lease]


class Listing(NamedTuple):
    images: list[ListedImage]  # the most recently used first
    builds: dict[str, Holder]  # by the name of what is being built
    now: float  # by the cache's clock, like the other times
    replaced: list[ReplacedImage]  # the most recently replaced first
    snapshots: list[ListedSnapshot]  # the most recently used first


def list_cache(cache: Cache) -> Listing:
    inventory = Inventory(cache)
    active_jobs = functools.cache(control.active_jobs)  # once for each cluster, in this listing
    items = sorted(inventory.images(Kind.IMAGE), key=lambda item: -item.last_use)
    replaced = []
    replaced_sizes: Counter[str] = Counter()
    for item in sorted(inventory.replaced_images(), key=lambda item: -item.last_use):
        leases = _holding(item, inventory.now, active_jobs)
        replaced.append(
            ReplacedImage(key_of(item.replaced_key), item.name, item.size, item.last_use, leases)
        )
        replaced_sizes[item.replaced_key] += item.size
    sizes: Counter[str] = Counter()
    for item in inventory.items.values():
        sizes[owning_key(item)] += item.size
    images = []
    for item in items:
        leases = _holding(item, inventory.now, active_jobs)
        frees = sizes[key_of(item.name)]
        images.append(_listed(cache, item, replaced_sizes[item.name], frees, leases))
    snapshots = []
    for item in sorted(inventory.images(Kind.SNAPSHOT), key=lambda item: -item.last_use):
        path = cache.slot(item.name).path
        leases = _holding(item, inventory.now, active_jobs)
        snapshots.append(ListedSnapshot(path.stem, path, item.size, item.last_use, leases))
    return Listing(images, inventory.builds, inventory.now, replaced, snapshots)


def _holding(item: Item, now: float, active_jobs: ActiveJobs) -> list[Lease]:
    return [lease for lease in item.leases if lease_holds(lease, now, active_jobs)]


def _listed(
    cache: Cache, item: Item, replaced_size: int, frees: int, leases: list[Lease]
) -> ListedImage:
    inputs = flatten(manifest_of(cache, item.name).inputs or {})
    return ListedImage(
        key=key_of(item.name),
        image=cache.slot(item.name).path,
        base=inputs.get("base"),
        tarball=inputs.get("tarball"),
        source=inputs.get("source"),
        size=item.size + replaced_size,
        built=item.image_time or 0,
        last_use=item.last_use,
        pinned=item.pinned,
        leases=leases,
        lies_on=[support.name for support in item.supports],
        is_layered=cache.slot(item.name).is_layered,
        profiles=inputs.get("profiles", []),
        query_hash=inputs.get("tarball query-hash"),
        frees=frees,
        own_layers_size=_own_layers_size(item),
    )


def _own_layers_size(entry: Item) -> int:
    key = key_of(entry.name)
    size = 0
    for layer in entry.supports:
        if layer.kind == Kind.LAYER and keys_lying_on(layer) == {key}:
            size += layer.size
    return size
