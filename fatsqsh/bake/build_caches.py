"""Keeps a directory from one build to the next, as a squashfs. It may vanish at any time."""

from __future__ import annotations

from pathlib import Path

from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import versions_of_build_cache
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.cache.verify import may_build_on
from fatsqsh.container import mksquashfs
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree, unique
from fatsqsh.core.manifest import Stamp
from fatsqsh.squashfs.image import LIKE_ENROOT


def restore(runner: StepRunner, cache: Cache, key: str, directory: Path) -> Entry | None:
    """Make `directory` from the newest version that this build may use, if there is one."""
    if runner.request.settings.refresh:
        return None
    for slot in versions_of_build_cache(cache, key):
        try:
            entry = use(cache, slot)
            if entry and cache.is_as_readable([slot.path]) and may_build_on(cache, [slot.path]):
                mksquashfs.unpack(slot.path, directory)
                return entry
        except (Failure, OSError):
            remove_tree(directory)
    return None


def store(runner: StepRunner, claim: Claim, key: str, directory: Path) -> Entry:
    runner.leaks.require_clean(directory)
    with staging(claim) as staged:
        mksquashfs.pack(directory, staged.path, LIKE_ENROOT, runner.builder.namespaces.as_root)
        slot = claim.cache.wheels(f"{key}-{unique()}")
        staged.seal(slot, Stamp())
        return publish(staged, slot)
