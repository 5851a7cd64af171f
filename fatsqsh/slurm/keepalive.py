"""Keeps an image in use while `srun` waits in the queue. Its job has no id yet that a lease could name."""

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
    """Until this process ends, or the program that it becomes."""
    theirs, ours = os.pipe()
    os.set_inheritable(ours, True)
    command = [sys.executable, "-P", "-m", __name__, cache_dir, key, str(interval)]
    with suppress(OSError):
        quiet = subprocess.DEVNULL
        subprocess.Popen(command, stdin=theirs, stdout=quiet, stderr=quiet, start_new_session=True)
    os.close(theirs)


if __name__ == "__main__":
    while not select.select([sys.stdin], [], [], float(sys.argv[3]))[0]:
        mark(Cache(sys.argv[1]), sys.argv[2])
