"""Lists the images in a cache, and the builds in progress."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.claim import Holder
from fatsqsh.cache.inventory import Inventory, Item, Lease
from fatsqsh.cache.layout import Cache, Kind
from fatsqsh.cache.policy import ActiveJobs, lease_holds
from fatsqsh.ops.compare import flatten
from fatsqsh.slurm import control
from fatsqsh.support.records import Json


class ListedImage(NamedTuple):
    key: str
    image: Path
    base: Json  # None where the manifest is gone
    tarball: Json
    size: int  # with its manifest, its log and the images that it replaced
    built: float
    last_use: float
    pinned: bool
    leases: list[Lease]  # those that still hold


class Listing(NamedTuple):
    images: list[ListedImage]  # the most recently used first
    builds: dict[str, Holder]  # by the name of what is being built
    now: float  # by the cache's clock, like the other times


def list_cache(cache: Cache) -> Listing:
    inventory = Inventory(cache)
    active_jobs = functools.cache(control.active_jobs)  # once for each cluster, in this listing
    items = sorted(inventory.images(Kind.IMAGE), key=lambda item: -item.last_use)
    images = [_listed(cache, item, inventory.now, active_jobs) for item in items]
    return Listing(images, inventory.builds, inventory.now)


def _listed(cache: Cache, item: Item, now: float, active_jobs: ActiveJobs) -> ListedImage:
    inputs = flatten(manifest_of(cache, item.name).inputs or {})
    return ListedImage(
        key=item.name,
        image=cache.image(item.name).path,
        base=inputs.get("base"),
        tarball=inputs.get("tarball"),
        size=item.size,
        built=item.image_time or 0,
        last_use=item.last_use,
        pinned=item.pinned,
        leases=[lease for lease in item.leases if lease_holds(lease, now, active_jobs)],
    )
