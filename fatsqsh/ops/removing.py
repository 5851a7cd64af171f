"""`fatsqsh rm`: removes the files of some keys, and on request every copy of their content."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, kept_manifests
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.kernels import kernels_of
from fatsqsh.cache.layers import is_whole_commit
from fatsqsh.cache.layout import Kind
from fatsqsh.cache.prune import Reason, carry_out, plan_removal
from fatsqsh.core.files import remove
from fatsqsh.ops.copies import copies_of
from fatsqsh.ops.pruning import Disposal, ask_slurm, outcome_of


class Removal(NamedTuple):
    outcomes: list[Disposal]
    errors: list[str]
    layers_left: int = 0  # how many of the keys' layers stay, without --with-layers
    still_shared: int = 0  # bytes of the keys' commits that stay, for later commits on them
    holders: Sequence[str] = ()  # other keys whose images contain the content of those layers
    unknown: Sequence[str] = ()  # keys whose layers are unknown because their manifest is gone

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
    items = [item for item in items if item.key in keys]
    kept = plan_removal(cache, inventory, items, active_jobs)
    # Where a key's image stays, so do its logs, its replaced copies and its layers.
    staying = [one for one in kept.decisions if not one.remove and _is_entry(one.item)]
    keys -= {decision.item.key for decision in staying}
    items = [item for item in items if item.key in keys]

    commits = {
        lower for item in items for lower in item.lower_images if is_whole_commit(lower.name)
    }
    shared = {commit for commit in commits if not set(items).issuperset(commit.dependents)}
    copies = copies_of(cache, inventory, keys)
    items += commits - shared
    kernels = {str(path.relative_to(cache.root)) for path in kernels_of(cache, keys)}
    items += [item for item in inventory.items.values() if item.name in kernels]
    left = [item for item in copies.items if item not in items]
    if with_layers:
        items, left = items + left, []

    plan = plan_removal(cache, inventory, items, active_jobs)
    decisions = plan.decisions
    errors: list[str] = []
    if not dry_run:
        decisions, errors = carry_out(cache, plan, active_jobs)
        # A key's manifests lead a later call to what is left. An entry leads to its own layers.
        spared = {one.reason for one in decisions if not one.remove} - {Reason.UNDER_AN_ENTRY}
        if not left and not spared:
            for manifest in (path for key in keys for path in kept_manifests(cache, key)):
                remove(manifest)
    outcomes = [outcome_of(decision) for decision in (*staying, *decisions)]
    if with_layers:
        return Removal(outcomes, errors, holders=copies.holders, unknown=copies.unknown)
    layers_left = sum(item.kind == Kind.LAYER and item not in shared for item in left)
    return Removal(outcomes, errors, layers_left, sum(commit.size for commit in shared))


def _is_entry(item: Item) -> bool:
    return item.kind == Kind.IMAGE and item.image_time is not None
