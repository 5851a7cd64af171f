"""Where the kernels of an image's jobs lie, and which of them go when the image does.

A store is a directory for one user, or the group, and one set of dependency layers. The name of
each archive in it begins with its scope, which says which jobs take it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.layout import KERNEL_STORE, Area
from fatsqsh.core.manifest import Manifest
from fatsqsh.core.recipe import CacheScope
from fatsqsh.core.request import digest


def store_of(cache: Cache, manifest: Manifest, is_of_group: bool) -> Path:
    inputs = manifest.inputs or {}
    layers = [layer.name for layer in manifest.layers]
    name = digest([inputs.get("arch"), layers or inputs.get("base")])
    return cache.path(KERNEL_STORE, owner="group" if is_of_group else str(os.geteuid()), key=name)


def scope_of_build(key: str, build: str) -> str:
    return f"{key}-{build}"


def kernels_of(cache: Cache, keys: Iterable[str]) -> set[Path]:
    """The archives of these keys' own builds, and the others that this user's jobs on them take."""
    archives: set[Path] = set()
    for key in keys:
        archives.update(cache.area(Area.KERNELS).glob(f"*/{scope_of_build(key, '*')}.zip"))
        for slot in (cache.image(key), cache.stack(key)):
            for is_of_group in (False, True):
                store = store_of(cache, manifest_of(cache, slot.name), is_of_group)
                archives.update(store.glob(f"{CacheScope.CONTENTS}-*.zip"))
    return archives


def clear_kernels(cache: Cache, key: str) -> None:
    for archive in kernels_of(cache, [key]):
        with suppress(OSError):  # prune may have removed it
            archive.unlink()
