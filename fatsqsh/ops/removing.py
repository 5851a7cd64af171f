"""`fatsqsh rm`: removes the files of some keys, and finds other images with the same layers."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, kept_manifests, manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.layers import is_whole_commit
from fatsqsh.cache.layout import Area, Kind, key_of
from fatsqsh.cache.prune import ActiveJobs, PrunePlan, carry_out, plan_removal
from fatsqsh.core.files import remove
from fatsqsh.ops.describing import flatten
from fatsqsh.ops.pruning import Disposal, ask_slurm, outcome_of

_KEY_IN_NAME = re.compile(rf"(?:{Kind.SNAPSHOT}-|{Area.LOGS}/)?(?P<key>[0-9a-f]{{16}})(?:[.-].*)?")


class Removal(NamedTuple):
    outcomes: list[Disposal]
    errors: list[str]
    layers_left: int  # how many of the keys' layers stay, without --with-layers
    holders: list[str]  # other keys whose images contain the content of those layers
    unknown: list[str]  # keys whose layers are unknown because their manifest is gone
    still_shared: int = 0  # bytes of the keys' commits that stay, for later commits on them

    @property
    def removed(self) -> list[Disposal]:
        return [outcome for outcome in self.outcomes if outcome.removed]

    @property
    def spared(self) -> list[Disposal]:
        return [outcome for outcome in self.outcomes if not outcome.removed]


def remove_keys(
    cache: Cache, prefixes: Sequence[str], with_layers: bool = False, dry_run: bool = False
) -> Removal:
    """Remove each key's fat image, layered entry, replaced copies, snapshot and logs."""
    keys = {full_key(cache, prefix, logs_too=True) for prefix in prefixes}
    inventory = Inventory(cache)
    active_jobs = functools.cache(ask_slurm)  # once for each cluster
    # A key that has only a pin or a lease has an item too, of no size and with no files.
    items = [item for item in inventory.items.values() if item.size or item.files]
    items = [item for item in items if owning_key(item) in keys]
    kept = plan_removal(cache, inventory, items, active_jobs)
    # Where a key's image stays, so do its logs, its replaced copies and its layers.
    staying = [one for one in kept.decisions if not one.remove and _is_entry(one.item)]
    keys -= {owning_key(decision.item) for decision in staying}
    items = [item for item in items if owning_key(item) in keys]

    commits = {
        lower for item in items for lower in item.lower_images if is_whole_commit(lower.name)
    }
    shared = {commit for commit in commits if not set(items).issuperset(commit.dependents)}
    layer_keys: set[str] = set()
    for item in items:
        layer_keys |= _layer_keys(cache, inventory, item)
    layers = _layers_and_dependents(inventory, layer_keys)
    removal = Removal([], [], len(set(layers) - commits), [], [])
    items += commits - shared
    if with_layers:
        items += [layer for layer in layers if layer not in items]
        holders = _holder_keys(cache, inventory, keys, layer_keys)
        removal = Removal([], [], 0, holders, _keys_without_manifest(cache, inventory))

    else:
        removal = removal._replace(still_shared=sum(commit.size for commit in shared))
    plan = plan_removal(cache, inventory, items, active_jobs)
    plan = plan._replace(decisions=[*staying, *plan.decisions])
    for key in () if dry_run else keys:
        for manifest in kept_manifests(cache, key):
            remove(manifest)
    return _apply_plan(cache, plan, active_jobs, removal, dry_run)


def owning_key(item: Item) -> str:
    """The key that `item` belongs to. Empty for an item that keys may share, such as a layer."""
    match = _KEY_IN_NAME.fullmatch(key_of(item.replaced_key or item.name))
    if match is None:
        return ""
    return match["key"]


def keys_lying_on(layer: Item) -> set[str]:
    return {owning_key(item) for item in layer.dependents if item.kind == Kind.IMAGE}


def _apply_plan(
    cache: Cache, plan: PrunePlan, active_jobs: ActiveJobs, removal: Removal, dry_run: bool
) -> Removal:
    decisions = plan.decisions
    errors: list[str] = []
    if not dry_run:
        decisions, errors = carry_out(cache, plan, active_jobs)
    return removal._replace(outcomes=list(map(outcome_of, decisions)), errors=errors)


def _is_entry(item: Item) -> bool:
    return item.kind == Kind.IMAGE and item.image_time is not None


def _layer_key(name: str) -> str:
    """Layers with one key were built from the same inputs, so they hold the same secret."""
    return name.removeprefix(f"{Kind.LAYER}-").partition("-")[0]


def _layer_keys(cache: Cache, inventory: Inventory, image: Item) -> set[str]:
    """The keys of the layers that went into an image, and of the layers below those."""
    if image.kind != Kind.IMAGE:
        return set()
    names = {lower.name for lower in image.lower_images if lower.kind == Kind.LAYER}
    if not image.replaced_key:
        manifest = manifest_of(cache, image.name)
        uses = filter(None, [manifest.layer, *manifest.layers])
        names |= {cache.layer(use.name).name for use in uses if use.name}
    pending = list(names)  # it grows as the loop goes
    for name in pending:
        layer = inventory.items.get(name)
        if layer is None:
            continue
        below = {lower.name for lower in layer.lower_images if lower.kind == Kind.LAYER}
        pending += below - names
        names |= below
    return set(map(_layer_key, names))


def _layers_and_dependents(inventory: Inventory, layer_keys: Collection[str]) -> list[Item]:
    """The layers with these keys, and the layers above them, which are useless alone."""
    layers = [item for item in inventory.images(Kind.LAYER) if _layer_key(item.name) in layer_keys]
    for layer in layers:  # it grows as the loop goes
        for above in layer.dependents:
            if above.kind == Kind.LAYER and above not in layers:
                layers.append(above)
    return layers


def _holder_keys(
    cache: Cache, inventory: Inventory, keys: set[str], layer_keys: set[str]
) -> list[str]:
    """A fat image holds a copy of each of its layers, and of any fat image used as its base."""
    paths = [str(cache.image(key).path) for key in keys]
    holders = set()
    for item in [*inventory.images(Kind.IMAGE), *inventory.replaced_images()]:
        key = owning_key(item)
        base = flatten(manifest_of(cache, key).inputs or {}).get("base")
        if base in paths or _layer_keys(cache, inventory, item) & layer_keys:
            holders.add(key)
    return sorted(holders - keys)


def _keys_without_manifest(cache: Cache, inventory: Inventory) -> list[str]:
    fat_images = [item for item in inventory.images(Kind.IMAGE) if item.name == key_of(item.name)]
    return sorted(item.name for item in fat_images if not manifest_of(cache, item.name).key)
