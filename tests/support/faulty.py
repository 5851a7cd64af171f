"""Runs fatsqsh with faults in its calls on the cache directory: `faulty.py PLAN ARGUMENTS...`.

PLAN is a JSON object. All of its keys are optional:

    trace   a file that gets a line for each call, such as "rename tmp/a used/b"
    at      a pattern for such lines; `nth` says which of the matching calls is meant, counting from 0
    do      what happens before that call: an errno's name, "kill", or "pause" (it creates the file `gate`, and
            goes on when that is removed); with `always`, before the later matches too
    reads   whether calls that only read count
    flock   a fake flock: "nothing", or an errno's name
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

PLAN = json.loads(sys.argv.pop(1))
CACHE = os.environ["FATSQSH_CACHE_DIR"]
# The positions of each call's paths or descriptors.
WRITES = {"link": (0, 1), "rename": (0, 1), "copy_file_range": (1,)} | dict.fromkeys(
    ("write", "pwrite", "fsync", "fdatasync", "ftruncate", "fchmod", "mkdir", "rmdir", "unlink"),
    (0,),
)
READS = dict.fromkeys(("lstat", "listdir"), (0,)) if PLAN.get("reads") else {}
matches, real_open = itertools.count(), open


def fail(name):
    raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


def before(name, *files):
    paths = [
        os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fsdecode(file)
        for file in files
    ]
    if not paths[0].startswith(CACHE):
        return
    line = " ".join([name, *(os.path.relpath(path, CACHE) for path in paths)])
    if "trace" in PLAN:
        with real_open(PLAN["trace"], "a") as trace:
            print(line, file=trace)
    if "do" not in PLAN or not re.search(PLAN.get("at", ""), line):
        return
    number = next(matches) - PLAN.get("nth", 0)
    if number < 0 or (number and not PLAN.get("always")):
        return
    if PLAN["do"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif PLAN["do"] == "pause":
        Path(PLAN["gate"]).touch()
        while os.access(PLAN["gate"], os.F_OK):
            time.sleep(0.01)
    else:
        fail(PLAN["do"])


def watch(name, positions, counts=lambda *arguments: True):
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
    if not isinstance(file, int) or mode not in ("wb", "ab"):
        return real_open(file, mode, *arguments, **options)
    return (
        WatchedFile(file, mode)
        if options.get("buffering") == 0
        else io.BufferedWriter(WatchedFile(file, mode))
    )


for call, places in (WRITES | READS).items():
    watch(call, places)
watch("open", (0,), lambda path, flags, *_: READS or flags & os.O_CREAT)
builtins.open = watched_open
if "flock" in PLAN:
    fcntl.flock = lambda *_: None if PLAN["flock"] == "nothing" else fail(PLAN["flock"])
if "clock" in PLAN:
    real_time = time.time
    time.time = lambda: real_time() + PLAN["clock"]

from fatsqsh.cli.main import main  # noqa: E402

main()
