"""The uncommitted changes that jobs ran with. They are kept for as long as the jobs' events are."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from fatsqsh.cache import layout
from fatsqsh.cache.directory import Cache, replace_file, time_limited
from fatsqsh.cache.events import KEPT_DAYS
from fatsqsh.cache.layout import Area
from fatsqsh.core.files import modified, names_unless_link, remove
from fatsqsh.core.units import DAY


@time_limited
def store_patch(cache: Cache, key: str, patch: bytes) -> str:
    """Returns its name. Only its user can read it, since a patch may hold any untracked file."""
    cache.create()
    name = hashlib.sha256(b"%d %s" % (os.geteuid(), patch)).hexdigest()[:16]
    path = patch_path(cache, key, name)
    try:
        os.utime(path)
    except FileNotFoundError:
        replace_file(cache.for_its_user_alone(), path, patch)
    return name


def patch_path(cache: Cache, key: str, name: str) -> Path:
    """`name` is read from the shared cache, so only its last component is trusted."""
    return cache.path(layout.PATCH, key=key, unique=os.path.basename(name))


def patches_of(cache: Cache, key: str = "") -> list[Path]:
    """Without a key, all of them."""
    directory = cache.area(Area.PATCHES)
    ours = filter(layout.PATCH.pattern.fullmatch, names_unless_link(directory))
    return [directory / name for name in ours if name.startswith(key)]


def expire_patches(cache: Cache, now: float, pinned_keys: set[str]) -> None:
    for path in patches_of(cache):
        is_pinned = path.name.partition(".")[0] in pinned_keys
        if now - modified(path) > KEPT_DAYS * DAY and not is_pinned:
            remove(path)
