"""What keeps an image from being pruned: its mark of last use, a pin, and leases.

A caller and a prune never wait for each other, yet no caller is handed an image that then goes:

    caller (`use`)                         prune (`take`)
    1. write the mark                      a. make an empty directory, the trap
    2. remove every trap of the image      b. read the mark again; stop if it is fresh
    3. check the image                     c. rename the image into the trap, never back

If 1 comes before b, prune stops. Otherwise the trap exists before 2, so either 2 makes c fail, or 3 sees a miss.
Each prune's trap has a name of its own, or one prune could rename into the trap that another had just made.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.entry import Entry, peek
from fatsqsh.cache.files import replace_file
from fatsqsh.cache.layout import Cache, Slot, names_in, remove, unique
from fatsqsh.support import context
from fatsqsh.support.owner import this_process


def mark_path(cache: Cache, name: str, suffix: str = "") -> Path:
    return cache.root / "used" / f"{name}{suffix}"


def use(cache: Cache, slot: Slot) -> Entry | None:
    """The slot's whole image, if it has one, safe from prune for the next hour."""
    if not os.path.lexists(slot.path):
        return None
    mark(cache, slot.name)
    return peek(slot)


def mark(cache: Cache, name: str) -> None:
    with suppress(OSError):  # a cache that is read-only or full still serves hits
        replace_file(cache, mark_path(cache, name))
    _disarm(cache, name)


def _disarm(cache: Cache, name: str) -> None:
    traps = mark_path(cache, name, ".prune")
    with suppress(OSError):
        for trap in names_in(traps):
            with suppress(OSError):
                os.rmdir(traps / trap)


def take(cache: Cache, slot: Slot, still_unused: Callable[[], bool]) -> bool:
    """Remove the slot's image unless a caller wants it. True if the slot is now empty."""
    trap = mark_path(cache, slot.name, ".prune") / f"{this_process()}.{unique()}"
    try:
        cache.mkdir(trap)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # No room even for a directory. Callers cannot write marks then either, so there is no race left to win.
        with suppress(OSError):
            os.rmdir(trap.parent)
        if not still_unused():
            return False
        slot.path.unlink(missing_ok=True)
        return True
    try:
        if not still_unused():
            return False
        try:
            os.rename(slot.path, trap / "image")
        except FileNotFoundError:
            return not os.path.lexists(slot.path) and still_unused()
        return True
    finally:
        clear_trap(trap)


def clear_trap(trap: Path) -> None:
    remove(trap / "image")
    with suppress(OSError):
        os.rmdir(trap)
        os.rmdir(trap.parent)


def set_pin(cache: Cache, name: str, pinned: bool) -> None:
    if pinned:
        replace_file(cache, mark_path(cache, name, ".pin"))
        _disarm(cache, name)
    else:
        mark_path(cache, name, ".pin").unlink(missing_ok=True)


def lease(cache: Cache, name: str, cluster: str, job: str) -> None:
    os.close(cache.open(mark_path(cache, name, f".lease.{cluster_label(cluster)}.{job}"), 0))


def cluster_label(cluster: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", cluster)[:100] or "unknown"


def lease_to_this_job(cache: Cache, name: str) -> None:
    job = context.environ().get("SLURM_JOB_ID", "")
    if job.isdecimal():
        with suppress(OSError):
            lease(cache, name, context.environ().get("SLURM_CLUSTER_NAME", ""), job)
