"""Runs a command while some files seem to lie on cold shared storage.

    unshare -Urm python -m scripts.bench.slow_storage MILLISECONDS FILE... -- COMMAND...

A FUSE file system serves the files. It delays every read, and serves many reads at once. It is
mounted anew for each command, so nothing of it is in the page cache.
"""

import os
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import mfusepy


class SlowFiles(mfusepy.Operations):  # type: ignore[misc]
    """The files are named by their numbers."""

    use_ns = True

    def __init__(self, paths: Sequence[str], delay: float) -> None:
        self._descriptors = [os.open(path, os.O_RDONLY) for path in paths]
        self._delay = delay

    def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
        if path == "/":
            return {"st_mode": stat.S_IFDIR | 0o755}
        status = os.fstat(self._descriptors[int(path[1:])])
        return {
            "st_mode": status.st_mode,
            "st_nlink": 1,
            "st_size": status.st_size,
            "st_mtime": status.st_mtime_ns,
        }

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        time.sleep(self._delay)
        return os.pread(self._descriptors[int(path[1:])], size, offset)


def main(milliseconds: str, *words: str) -> int:
    paths, command = words[: words.index("--")], words[words.index("--") + 1 :]
    directory = Path(tempfile.mkdtemp())
    server = os.fork()
    if server == 0:
        files = SlowFiles(paths, float(milliseconds) / 1000)
        caching = {"kernel_cache": True, "attr_timeout": 3600, "entry_timeout": 3600}
        mfusepy.FUSE(files, str(directory), foreground=True, **caching)
        os._exit(0)
    try:
        while not directory.is_mount():
            if os.waitpid(server, os.WNOHANG)[0]:
                sys.exit("cannot mount the slow file system")
            time.sleep(0.01)
        for number, path in enumerate(paths):
            subprocess.run(["mount", "--bind", directory / str(number), path], check=True)
        return subprocess.run(command).returncode
    finally:
        subprocess.run(["umount", "--lazy", directory])
        os.kill(server, signal.SIGKILL)
        directory.rmdir()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
