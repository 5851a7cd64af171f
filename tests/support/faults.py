"""Puts faults into a process's calls on the cache directory.

As a program it runs fatsqsh with them: `faults.py PLAN ARGUMENTS...`, where PLAN is JSON.
All the keys of a plan are optional:

    trace   a file that gets a line for each call, such as "rename tmp/a used/b"
    at      a pattern for such lines
    nth     which of the matching calls is meant, counting from 0
    always  whether the later matches are meant too
    do      what happens before that call: an errno's name, "kill" or "pause"
    gate    a file that is made when the fault strikes; a pause lasts until it is removed
    reads   whether calls that only read count
    flock   what flock does: "real", "nothing", or an errno's name
    clock   seconds by which this process's clock is wrong
"""

import builtins
import errno
import fcntl
import io
import itertools
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

PLAN = {}  # of this process, once `inject` has been called
# For each watched function of `os`, which of its arguments are paths or descriptors.
WRITES = {
    "copy_file_range": (1,),
    "fchmod": (0,),
    "fdatasync": (0,),
    "fsync": (0,),
    "ftruncate": (0,),
    "link": (0, 1),
    "mkdir": (0,),
    "pwrite": (0,),
    "rename": (0, 1),
    "rmdir": (0,),
    "unlink": (0,),
    "write": (0,),
}
READS = {"listdir": (0,), "lstat": (0,)}
matches = itertools.count()
real_open = open
real_time = time.time


def fail(name):
    raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


def path_of(file):
    if isinstance(file, int):
        return os.readlink(f"/proc/self/fd/{file}")
    return os.fsdecode(file)


def before(name, *files):
    """Runs before each watched call, and does to it what the plan says."""
    paths = [path_of(file) for file in files]
    cache = os.environ["FATSQSH_CACHE_DIR"]
    if not paths[0].startswith(cache):
        return
    line = " ".join([name, *(os.path.relpath(path, cache) for path in paths)])
    if "trace" in PLAN:
        with real_open(PLAN["trace"], "a") as trace:
            print(line, file=trace)
    if "do" not in PLAN or not re.search(PLAN.get("at", ""), line):
        return
    number = next(matches) - PLAN.get("nth", 0)
    if number < 0 or (number > 0 and not PLAN.get("always")):
        return
    if "gate" in PLAN:
        Path(PLAN["gate"]).touch()
    if PLAN["do"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif PLAN["do"] == "pause":
        while os.access(PLAN["gate"], os.F_OK):
            time.sleep(0.005)
    else:
        fail(PLAN["do"])


def watch(name, positions, counts=lambda *arguments: True):
    """Wrap a function of `os`. `counts` says from its arguments whether a call is of interest."""
    real = getattr(os, name)

    def watched(*arguments, **options):
        if counts(*arguments):
            before(name, *(arguments[position] for position in positions))
        return real(*arguments, **options)

    setattr(os, name, watched)


class WatchedFile(io.FileIO):
    def write(self, data):
        before("write", self.fileno())
        return super().write(data)


def watched_open(file, mode="r", *arguments, **options):
    """Python's file objects write without calling `os.write`, so they are watched separately."""
    if not isinstance(file, int) or mode not in ("wb", "ab"):
        return real_open(file, mode, *arguments, **options)
    if options.get("buffering") == 0:
        return WatchedFile(file, mode)
    return io.BufferedWriter(WatchedFile(file, mode))


def open_counts(path, flags, *_):
    return PLAN.get("reads") or flags & os.O_CREAT


def fake_flock(*_):
    if PLAN["flock"] != "nothing":
        fail(PLAN["flock"])


def inject(plan):
    """It cannot be undone, so it is for a process that runs one command."""
    PLAN.update(plan)
    for call, positions in WRITES.items():
        watch(call, positions)
    if PLAN.get("reads"):
        for call, positions in READS.items():
            watch(call, positions)
    watch("open", (0,), open_counts)
    builtins.open = watched_open
    if PLAN.get("flock", "real") != "real":
        fcntl.flock = fake_flock
    if "clock" in PLAN:
        time.time = lambda: real_time() + PLAN["clock"]


if __name__ == "__main__":
    from fatsqsh.cli.main import main

    inject(json.loads(sys.argv.pop(1)))
    main()
