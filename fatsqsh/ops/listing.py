"""Lists the images and the imports in a cache, and the builds in progress."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.catalog import manifest_of, why_failed
from fatsqsh.cache.claim import Holder
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Inventory, Item, Lease
from fatsqsh.cache.layers import is_whole_commit
from fatsqsh.cache.layout import Kind, key_of
from fatsqsh.cache.parts import added, in_each_part
from fatsqsh.cache.pins import Pin
from fatsqsh.cache.prune import ActiveJobs, lease_holds
from fatsqsh.core.records import Json
from fatsqsh.ops.describing import flatten
from fatsqsh.ops.pruning import owner_of
from fatsqsh.ops.statistics import Usage, usage_of
from fatsqsh.slurm import control

_ATTEMPT_LOG = re.compile(r"logs/[0-9a-f]{16}\.[0-9a-f]+\.log")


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
    leases: list[Lease]  # only the active leases
    lies_on: list[str]  # of a layered entry: its layers, and its base if the cache holds that
    is_layered: bool
    is_live: bool
    profiles: Json
    query_hash: Json  # stands for the values in the tarball's query, which are masked
    frees: int  # the bytes that `rm` of its key would free
    own_layers_size: int  # of the layers that no other key uses
    owner: str | None
    build: str | None


class ReplacedImage(NamedTuple):
    key: str
    name: str  # as in prune's output
    size: int
    replaced: float
    leases: list[Lease]  # of the jobs that may still have it mounted


class ListedSnapshot(NamedTuple):
    key: str
    path: Path
    size: int
    last_use: float
    leases: list[Lease]


class FailedBuild(NamedTuple):
    key: str
    time: float
    reason: str
    log: str
    owner: str | None


class ListedImport(NamedTuple):
    image: str  # its name in the registry
    path: Path
    size: int  # with the layers that it downloaded
    last_use: float
    pinned: bool
    leases: list[Lease]
    owner: str | None


class Listing(NamedTuple):
    images: list[ListedImage]  # the most recently used first
    builds: dict[str, Holder]  # by the name of what is being built
    now: float  # by the cache's clock, like the other times
    replaced: list[ReplacedImage]  # the most recently replaced first
    snapshots: list[ListedSnapshot]  # the most recently used first
    failed: list[FailedBuild]  # the keys whose last build failed, the latest first
    pins: list[Pin]
    usage: Usage
    imports: list[ListedImport]  # the most recently used first

    def of_keys(self, keys: set[str]) -> Listing:
        return self._replace(
            images=[image for image in self.images if image.key in keys],
            builds={name: holder for name, holder in self.builds.items() if name in keys},
            replaced=[image for image in self.replaced if image.key in keys],
            snapshots=[snapshot for snapshot in self.snapshots if snapshot.key in keys],
            failed=[build for build in self.failed if build.key in keys],
            pins=[pin for pin in self.pins if pin.key in keys],
            imports=[],
        )


def list_parts(cache: Cache) -> list[Listing]:
    active_jobs = functools.cache(control.active_jobs)  # once for each cluster, in this listing
    return list(in_each_part(cache, lambda part: _list_part(part, active_jobs)).values())


def as_one(listings: Sequence[Listing]) -> Listing:
    nothing = Listing([], {}, 0, [], [], [], [], Usage(0, 0, 0), [])
    total = functools.reduce(added, [one._replace(builds={}) for one in listings], nothing)
    return total._replace(
        images=sorted(total.images, key=lambda image: -image.last_use),
        imports=sorted(total.imports, key=lambda one: -one.last_use),
        builds={name: holder for one in listings for name, holder in one.builds.items()},
        now=max((one.now for one in listings), default=0),
    )


def _list_part(cache: Cache, active_jobs: ActiveJobs) -> Listing:
    inventory = Inventory(cache)
    items = sorted(inventory.images(Kind.IMAGE), key=lambda item: -item.last_use)
    replaced = []
    replaced_sizes: Counter[str] = Counter()
    for item in sorted(inventory.replaced_images(), key=lambda item: -item.last_use):
        leases = _active_leases(item, inventory.now, active_jobs)
        replaced.append(
            ReplacedImage(key_of(item.replaced_key), item.name, item.size, item.last_use, leases)
        )
        replaced_sizes[item.replaced_key] += item.size
    sizes: Counter[str] = Counter()
    for item in inventory.items.values():
        keys = item.keys_above if is_whole_commit(item.name) else {item.key}
        if len(keys) == 1:
            sizes[keys.pop()] += item.size
    images = []
    for item in items:
        leases = _active_leases(item, inventory.now, active_jobs)
        frees = sizes[key_of(item.name)]
        images.append(_listed_image(cache, item, replaced_sizes[item.name], frees, leases))
    snapshots = []
    for item in sorted(inventory.images(Kind.SNAPSHOT), key=lambda item: -item.last_use):
        path = cache.slot(item.name).path
        leases = _active_leases(item, inventory.now, active_jobs)
        snapshots.append(ListedSnapshot(item.key, path, item.size, item.last_use, leases))
    imports = []
    for item in inventory.images(Kind.BASE):
        if item.image_name:  # any other is a pin's copy of a local base
            leases = _active_leases(item, inventory.now, active_jobs)
            facts = (item.size, item.last_use, item.pinned, leases, owner_of(item))
            imports.append(ListedImport(item.image_name, cache.slot(item.name).path, *facts))
    failed = _failed_builds(inventory, images)
    return Listing(
        images,
        inventory.builds,
        inventory.now,
        replaced,
        snapshots,
        failed,
        inventory.pins,
        usage_of(cache, inventory),
        imports,
    )


def _failed_builds(inventory: Inventory, images: list[ListedImage]) -> list[FailedBuild]:
    """A build that succeeds renames its log, so one with the name of an attempt has failed."""
    last_built = {image.key: image.built for image in sorted(images, key=lambda one: one.built)}
    logs = [item for item in inventory.items.values() if _ATTEMPT_LOG.fullmatch(item.name)]
    failed: dict[str, FailedBuild] = {}
    for log in sorted(logs, key=lambda item: -item.last_use):
        key = log.key
        if log.busy or key in failed or log.last_use <= last_built.get(key, 0):
            continue
        reason = why_failed(Path(log.files[0])) or "it was interrupted"
        failed[key] = FailedBuild(key, log.last_use, reason, log.files[0], owner_of(log))
    return list(failed.values())


def _active_leases(item: Item, now: float, active_jobs: ActiveJobs) -> list[Lease]:
    return [lease for lease in item.leases if lease_holds(lease, now, active_jobs)]


def _listed_image(
    cache: Cache, item: Item, replaced_size: int, frees: int, leases: list[Lease]
) -> ListedImage:
    manifest = manifest_of(cache, item.name)
    inputs = flatten(manifest.inputs or {})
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
        lies_on=[lower.name for lower in item.lower_images],
        is_layered=cache.slot(item.name).is_layered,
        is_live=manifest.is_live,
        profiles=inputs.get("profiles", []),
        query_hash=inputs.get("tarball query-hash"),
        frees=frees,
        owner=owner_of(item),
        build=manifest.id,
        own_layers_size=_own_layers_size(item),
    )


def _own_layers_size(entry: Item) -> int:
    key = key_of(entry.name)
    size = 0
    for layer in entry.lower_images:
        is_of_a_step = layer.kind == Kind.LAYER and not is_whole_commit(layer.name)
        if is_of_a_step and layer.keys_above == {key}:
            size += layer.size
    return size
