"""What keeps an image from being pruned: its mark of last use, a pin, and leases.

A caller and a prune never wait for each other, yet no caller gets an image that is then removed:

    caller (`use`)                         prune (`take`)
    1. write the mark                      a. make an empty directory, the trap
    2. remove every trap of the image      b. read the mark again; stop if it is fresh
    3. check the image                     c. rename the image into the trap, never back

If 1 comes before b, prune stops. Otherwise the trap exists before 2, so either 2 makes c fail, or
3 sees a miss.

A mark that is under FRESH_SECONDS old is not written again, or each node of a job would write it.

Each prune's trap has a name of its own, or one prune could rename into the trap that another had
just made.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache, replace_file, time_limited
from fatsqsh.cache.entry import Entry, images_below, lower_slots, peek, replaced_build
from fatsqsh.cache.layout import Slot
from fatsqsh.core import context
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import modified, names_in, remove
from fatsqsh.squashfs.superblock import ImageError

FRESH_SECONDS = 120


@time_limited
def find(cache: Cache, key: str, layered: bool = False) -> Entry | None:
    """`use` the fat image of `key`, in a cache that may not exist yet.

    With `layered`, the key's layered entry counts too. If both exist, the later build is taken.
    """
    try:
        slots = [cache.image(key)]
        if layered:
            slots.append(cache.stack(key))
            slots.sort(key=lambda slot: -modified(slot.path))
        for slot in slots:
            if entry := use(cache, slot):
                return entry
    except FileNotFoundError:
        pass
    return None


@time_limited
def find_build(cache: Cache, name: str, build: str) -> Entry | None:
    """`use` one exact build of the slot `name`, through its held link if it was replaced."""
    slot = cache.slot(name)
    entry = use(cache, slot)
    if entry and entry.id == build:
        return entry
    entry = replaced_build(cache, slot, build)
    if entry is None:
        return None
    mark(cache, entry.path.name)  # the slot's own mark speaks only for its latest build
    return use(cache, slot._replace(path=entry.path))


def use(cache: Cache, slot: Slot) -> Entry | None:
    """The slot's image if it is intact, marked so that prune spares it for the next hour."""
    if not os.path.lexists(slot.path):
        return None
    mark(cache, slot.name)
    entry = peek(slot)
    if entry is None or not entry.stamp.below:
        return entry
    for name in lower_slots(entry):
        mark(cache, name)
    try:
        return entry._replace(below=images_below(cache, entry))
    except ImageError:
        return None


def build_in(cache: Cache, name: str) -> str:
    """The id of the build that the slot `name` has now. Empty if it has none."""
    with suppress(OSError):
        if entry := peek(cache.slot(name)):
            return entry.id
    return ""


def keep(cache: Cache, name: str, build: str) -> None:
    """Mark the slot `name`, and that build of it with whatever it lies on."""
    mark(cache, name)
    with suppress(OSError, Failure):
        find_build(cache, name, build)


def mark(cache: Cache, name: str) -> None:
    cache = cache.holder_of(name)
    with suppress(OSError):  # a cache that is read-only or full still serves hits
        if abs(time.time() - modified(cache.mark(name))) > FRESH_SECONDS:
            replace_file(cache, cache.mark(name))
    _remove_traps(cache, name)


def _remove_traps(cache: Cache, name: str) -> None:
    traps = cache.traps(name)
    with suppress(OSError):
        for trap in names_in(traps):
            with suppress(OSError):
                os.rmdir(traps / trap)


def take(cache: Cache, slot: Slot, still_unused: Callable[[], bool]) -> bool:
    """Remove the slot's image unless a caller wants it. True if the slot is now empty."""
    trap = cache.new_trap(slot.name)
    try:
        cache.mkdir(trap)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        with suppress(OSError):
            os.rmdir(trap.parent)
        return _take_without_trap(slot, still_unused)
    try:
        if not still_unused():
            return False
        try:
            os.rename(slot.path, trap / "image")
        except FileNotFoundError:  # a caller removed the trap, or another prune took the image
            return not os.path.lexists(slot.path) and still_unused()
        return True
    finally:
        clear_trap(trap)


def _take_without_trap(slot: Slot, still_unused: Callable[[], bool]) -> bool:
    """For a disk with no room for a trap. Callers cannot write marks then, so there is no race."""
    if not still_unused():
        return False
    slot.path.unlink(missing_ok=True)
    return True


def clear_trap(trap: Path) -> None:
    remove(trap / "image")
    with suppress(OSError):
        os.rmdir(trap)
        os.rmdir(trap.parent)


def set_pin(cache: Cache, name: str, pinned: bool) -> None:
    if pinned:
        replace_file(cache, cache.pin(name))
        _remove_traps(cache, name)
        _remove_traps(cache, cache.stack(name).name)
    else:
        cache.pin(name).unlink(missing_ok=True)


def lease(cache: Cache, name: str, cluster: str, job: str) -> None:
    path = cache.lease(name, cluster, job)
    with suppress(FileExistsError):
        if not os.path.lexists(path):  # a stat is cheaper for a file server than a failed create
            os.close(cache.open(path))


def lease_to_this_job(cache: Cache, name: str) -> None:
    job = context.environ().get("SLURM_JOB_ID", "")
    if job.isdecimal():
        with suppress(OSError):
            cluster = context.environ().get("SLURM_CLUSTER_NAME", "")
            lease(cache.holder_of(name), name, cluster, job)
