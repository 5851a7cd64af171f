"""Removes what the cache holds of some keys, and finds out where their layers' content lives on."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, manifest_of
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.layout import Area, Cache, Kind, key_of
from fatsqsh.cache.policy import ActiveJobs
from fatsqsh.cache.prune import Plan, carry_out, plan_removal
from fatsqsh.ops.compare import flatten
from fatsqsh.ops.pruning import Outcome, ask_slurm, outcome_of

_OF_A_KEY = re.compile(rf"(?:{Kind.SNAPSHOT}-|{Area.LOGS}/)?(?P<key>[0-9a-f]{{16}})(?:\..*)?")


class Removal(NamedTuple):
    outcomes: list[Outcome]
    errors: list[str]
    layers_left: int  # of the keys' layers, if they were not asked for
    holders: list[str]  # the other keys whose images hold what those layers hold
    unknown: list[str]  # the keys whose manifest is gone, and with it the names of their layers

    @property
    def removed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.removed]

    @property
    def spared(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.removed]


def remove_keys(
    cache: Cache, prefixes: Sequence[str], with_layers: bool = False, dry_run: bool = False
) -> Removal:
    """Of each: the fat image, the layered entry, replaced copies, the snapshot and the logs."""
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

    layer_keys: set[str] = set()
    for item in items:
        layer_keys |= _layer_keys(cache, inventory, item)
    layers = _layers_with(inventory, layer_keys)
    removal = Removal([], [], len(layers), [], [])
    if with_layers:
        items += layers
        holders = _holders(cache, inventory, keys, layer_keys)
        removal = Removal([], [], 0, holders, _without_manifest(cache, inventory))

    plan = plan_removal(cache, inventory, items, active_jobs)
    plan = plan._replace(decisions=[*staying, *plan.decisions])
    return _carried_out(cache, plan, active_jobs, removal, dry_run)


def owning_key(item: Item) -> str:
    """Empty for what several keys may share."""
    match = _OF_A_KEY.fullmatch(key_of(item.replaced_key or item.name))
    if match is None:
        return ""
    return match["key"]


def keys_lying_on(layer: Item) -> set[str]:
    return {owning_key(item) for item in layer.dependents if item.kind == Kind.IMAGE}


def _carried_out(
    cache: Cache, plan: Plan, active_jobs: ActiveJobs, removal: Removal, dry_run: bool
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
    """Of the layers that went into an image, and of those that they lie on."""
    if image.kind != Kind.IMAGE:
        return set()
    names = {support.name for support in image.supports if support.kind == Kind.LAYER}
    if not image.replaced_key:
        manifest = manifest_of(cache, image.name)
        uses = filter(None, [manifest.layer, *manifest.layers])
        names |= {cache.layer(use.name).name for use in uses if use.name}
    pending = list(names)  # it grows as the loop goes
    for name in pending:
        layer = inventory.items.get(name)
        if layer is None:
            continue
        below = {support.name for support in layer.supports if support.kind == Kind.LAYER}
        pending += below - names
        names |= below
    return set(map(_layer_key, names))


def _layers_with(inventory: Inventory, layer_keys: Collection[str]) -> list[Item]:
    """With the layers that lie on them, which are of no use alone."""
    layers = [item for item in inventory.images(Kind.LAYER) if _layer_key(item.name) in layer_keys]
    for layer in layers:  # it grows as the loop goes
        for above in layer.dependents:
            if above.kind == Kind.LAYER and above not in layers:
                layers.append(above)
    return layers


def _holders(cache: Cache, inventory: Inventory, keys: set[str], layer_keys: set[str]) -> list[str]:
    """A fat image has its own copy of each layer, and of a fat image that was its base."""
    paths = [str(cache.image(key).path) for key in keys]
    holders = set()
    for item in [*inventory.images(Kind.IMAGE), *inventory.replaced_images()]:
        key = owning_key(item)
        base = flatten(manifest_of(cache, key).inputs or {}).get("base")
        if base in paths or _layer_keys(cache, inventory, item) & layer_keys:
            holders.add(key)
    return sorted(holders - keys)


def _without_manifest(cache: Cache, inventory: Inventory) -> list[str]:
    fat_images = [item for item in inventory.images(Kind.IMAGE) if item.name == key_of(item.name)]
    return sorted(item.name for item in fat_images if not manifest_of(cache, item.name).key)
