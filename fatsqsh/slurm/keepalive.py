"""Keeps prune from removing an image while `srun` waits in the queue.

The job has no id yet that a lease could name, so a process or thread renews the image's mark.
It stays with the build that the slot had at first, because the job starts that one.
"""

from __future__ import annotations

import os
import select
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.marks import build_in, keep
from fatsqsh.core.units import MINUTE

_INTERVAL = 10 * MINUTE


def keep_in_use(cache_dir: str, slot: str, interval: float = _INTERVAL) -> None:
    """Mark `slot` until this process, or the program that it execs, ends."""
    # Nothing is ever written to the pipe. It closes when we end, which tells the child to end too.
    read_end, write_end = os.pipe()
    os.set_inheritable(write_end, True)
    with suppress(OSError):
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, cache_dir, slot, str(interval)],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    os.close(read_end)


def keep_in_use_with(owner: object, cache_dir: str, slot: str, interval: float = _INTERVAL) -> None:
    """Mark `slot` while the object `owner` exists: for API callers, which outlive their srun."""
    is_gone = threading.Event()
    weakref.finalize(owner, is_gone.set)

    def mark_until_gone() -> None:
        build = build_in(Cache(cache_dir), slot)
        while not is_gone.wait(interval):
            keep(Cache(cache_dir), slot, build)

    threading.Thread(target=mark_until_gone, daemon=True).start()


def _mark_until_input_closes(cache_dir: str, slot: str, interval: str) -> None:
    build = build_in(Cache(cache_dir), slot)
    while True:
        closed, _, _ = select.select([sys.stdin], [], [], float(interval))
        if closed:
            return
        keep(Cache(cache_dir), slot, build)


if __name__ == "__main__":
    _mark_until_input_closes(*sys.argv[1:])
