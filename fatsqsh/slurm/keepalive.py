"""Keeps an image in use while `srun` waits in the queue.

Its job has no id yet that a lease could name. So a small process marks the image now and then.
"""

from __future__ import annotations

import os
import select
import subprocess
import sys
from contextlib import suppress

from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import mark
from fatsqsh.support.units import MINUTE


def keep_in_use(cache_dir: str, key: str, interval: float = 10 * MINUTE) -> None:
    """Until this process ends, or the program that it becomes by `exec`."""
    # Nothing is ever written to the pipe. It closes when we end, which tells the child to end too.
    read_end, write_end = os.pipe()
    os.set_inheritable(write_end, True)
    with suppress(OSError):
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, cache_dir, key, str(interval)],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    os.close(read_end)


def _mark_until_input_closes(cache_dir: str, key: str, interval: str) -> None:
    while True:
        closed, _, _ = select.select([sys.stdin], [], [], float(interval))
        if closed:
            return
        mark(Cache(cache_dir), key)


if __name__ == "__main__":
    _mark_until_input_closes(*sys.argv[1:])
