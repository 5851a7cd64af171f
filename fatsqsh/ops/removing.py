"""`fatsqsh rm`: removes some keys or imports, and on request every copy of a key's content."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name, canonicalize_version, parse_wheel_filename

from fatsqsh.cache.catalog import full_key, kept_manifests, manifest_of
from fatsqsh.cache.directory import Cache, read_record
from fatsqsh.cache.entry import peek
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.kernels import kernels_of, store_of
from fatsqsh.cache.layers import CACHE_MOUNT, is_whole_commit
from fatsqsh.cache.layout import Kind, key_of
from fatsqsh.cache.parts import Part, added
from fatsqsh.cache.patches import patches_of
from fatsqsh.cache.prune import Reason, carry_out, plan_removal
from fatsqsh.core.files import remove
from fatsqsh.core.manifest import Manifest, Stamp
from fatsqsh.ops.describing import INSTRUCTIONS, flatten
from fatsqsh.ops.names import import_named, parts_with
from fatsqsh.ops.pruning import Disposal, outcome_of
from fatsqsh.slurm import control
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import DIRECTORY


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


def remove_named(
    cache: Cache, words: Sequence[str], with_layers: bool = False, dry_run: bool = False
) -> Removal:
    """Remove keys and imports, from every part of the cache that has them."""
    keys: defaultdict[Part, set[str]] = defaultdict(set)
    images: defaultdict[Part, set[str]] = defaultdict(set)
    for word in words:  # first, so that a mistake in one word removes nothing
        for part in parts_with(cache, word):
            with part.acting() as own:
                if image := import_named(own, word):
                    images[part].add(str(image))
                else:
                    keys[part].add(full_key(own, word, logs_too=True))
    removals = []
    for part in {**keys, **images}:
        with part.acting() as own:
            removals.append(_remove(own, keys[part], images[part], with_layers, dry_run))
    return functools.reduce(added, removals)


def _remove(
    cache: Cache, keys: set[str], images: set[str], with_layers: bool, dry_run: bool
) -> Removal:
    """Remove each key's fat image, layered entry, replaced copies, snapshot and logs."""
    inventory = Inventory(cache)
    active_jobs = functools.cache(control.active_jobs)  # once for each cluster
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
    for base in (item for item in inventory.images(Kind.BASE) if item.image_name in images):
        items += [item for item in _with_unused_layers(base, items) if item not in items]

    plan = plan_removal(cache, inventory, items, active_jobs)
    decisions = plan.decisions
    errors: list[str] = []
    if not dry_run:
        decisions, errors = carry_out(plan, active_jobs)
        for patch in (path for key in keys for path in patches_of(cache, key)):
            remove(patch)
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


def _with_unused_layers(base: Item, going: Sequence[Item]) -> list[Item]:
    """Layers are useless without their base. An entry that stays keeps them all."""
    if any(item.kind == Kind.IMAGE and item not in going for item in base.dependents):
        return [base]
    return [base, *base.dependents]


def _is_entry(item: Item) -> bool:
    return item.kind == Kind.IMAGE and item.image_time is not None


class Copies(NamedTuple):
    items: list[Item]  # what belongs to no one entry, and can be made again
    holders: list[str]  # the other keys whose images have the same content
    unknown: list[str]  # the keys of fat images whose manifests are gone, and so may be holders


class _Package(NamedTuple):
    name: str
    version: str

    @classmethod
    def of(cls, name: str, version: object) -> _Package:
        return cls(canonicalize_name(name), canonicalize_version(str(version)))


def copies_of(cache: Cache, inventory: Inventory, keys: set[str]) -> Copies:
    if not keys:
        return Copies([], [], [])
    images = [*inventory.images(Kind.IMAGE), *inventory.replaced_images()]
    manifests = {image: _manifest_of_image(cache, image) for image in images}
    stamps = {layer: _stamp_of(cache, layer) for layer in inventory.images(Kind.LAYER)}

    own_images = [image for image in images if image.key in keys]
    own_manifests = [manifest for key in keys for manifest in _all_manifests(cache, key)]
    own_layers = _layer_keys(cache, inventory, own_images, own_manifests)
    own_layers |= {_layer_key(layer.name) for layer in stamps if stamps[layer].key in keys}
    own_stamps = [stamps[layer] for layer in stamps if _layer_key(layer.name) in own_layers]

    installed = {package for one in own_stamps for package in _resolved(one)}
    for manifest in own_manifests:
        installed |= {_Package.of(*pair) for pair in (manifest.packages or {}).items()}
    wheels = {item: _wheels_in(cache, item) & installed for item in inventory.images(Kind.WHEELS)}
    compiled = {package for packages in wheels.values() for package in packages}
    # The project's other layers got those wheels from the cache too.
    projects = {one.project for one in own_stamps}
    for layer, one in stamps.items():
        if one.project in projects and _resolved(one) & compiled:
            own_layers.add(_layer_key(layer.name))

    items = _layers_and_dependents(inventory, own_layers)
    items += [item for item in wheels if wheels[item]]
    if any(
        "type=cache" in str(flatten(one.inputs or {}).get(INSTRUCTIONS)) for one in own_manifests
    ):
        items += [item for item in wheels if item.name.startswith(f"{Kind.WHEELS}-{CACHE_MOUNT}")]
    items += _kernels_of_all_users(cache, inventory, own_manifests)
    # A killed build leaves files whose names do not tell its key.
    items += [one for one in inventory.items.values() if one.kind == Kind.LEFTOVER and not one.busy]

    # A fat image holds a copy of each of its layers, and of any fat image used as its base.
    own_paths = [str(cache.image(key).path) for key in keys]
    holders = set()
    unknown = set()
    for image, manifest in manifests.items():
        base = flatten(manifest.inputs or {}).get("base")
        if base in own_paths or _layer_keys(cache, inventory, [image], [manifest]) & own_layers:
            holders.add(image.key)
        if not manifest.key and not image.lower_images:
            unknown.add(image.key)
    return Copies(items, sorted(holders - keys), sorted(unknown))


def _manifest_of_image(cache: Cache, image: Item) -> Manifest:
    if image.replaced_key:
        return read_record(Manifest, cache.kept_manifest(key_of(image.replaced_key), image.build))
    return manifest_of(cache, image.name)


def _all_manifests(cache: Cache, key: str) -> list[Manifest]:
    """Also of the key's builds that are gone, whose layers may have outlived them."""
    current = [manifest_of(cache, slot.name) for slot in (cache.image(key), cache.stack(key))]
    return current + [read_record(Manifest, path) for path in kept_manifests(cache, key)]


def _stamp_of(cache: Cache, layer: Item) -> Stamp:
    with suppress(OSError):
        if entry := peek(cache.slot(layer.name)):
            return entry.stamp
    return Stamp()


def _resolved(stamp: Stamp) -> set[_Package]:
    return {_Package.of(package.name, package.version) for package in stamp.resolved or ()}


def _layer_key(name: str) -> str:
    """Layers with one key were built from the same inputs, so they hold the same secret."""
    return name.removeprefix(f"{Kind.LAYER}-").partition("-")[0]


def _layer_keys(
    cache: Cache, inventory: Inventory, images: Iterable[Item], manifests: Iterable[Manifest]
) -> set[str]:
    """The keys of the layers that went into some builds, and of the layers below those."""
    names = {lower.name for image in images for lower in image.lower_images}
    for manifest in manifests:
        uses = filter(None, [manifest.layer, *manifest.layers])
        names |= {cache.layer(use.name).name for use in uses if use.name}
        names |= set(manifest.lies_on or ())
    names = {name for name in names if name.startswith(f"{Kind.LAYER}-")}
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


def _wheels_in(cache: Cache, item: Item) -> set[_Package]:
    packages = set()
    with suppress(OSError, ImageError), Image(cache.slot(item.name).path) as image:
        directories = [read_tree(image)]  # it grows as the loop goes
        for directory in directories:
            for name, node in directory.children.items():
                if node.kind == DIRECTORY:
                    directories.append(node)
                with suppress(ValueError):  # it is no wheel
                    packages.add(_Package.of(*parse_wheel_filename(os.fsdecode(name))[:2]))
    return packages


def _kernels_of_all_users(
    cache: Cache, inventory: Inventory, manifests: Iterable[Manifest]
) -> list[Item]:
    """A store's name is its user's id, and then what the jobs that share it have in common."""

    def shared_part(store: Path) -> str:
        return store.name.partition("-")[2]

    stores = {shared_part(store_of(cache, one, is_of_group=True)) for one in manifests}
    archives = [item for item in inventory.items.values() if item.kind == Kind.KERNELS]
    return [item for item in archives if shared_part(Path(item.name).parent) in stores]
