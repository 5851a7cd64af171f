"""Runs a command while some files seem to lie on cold shared storage.

    unshare -Urm python -m scripts.bench.slow_storage [OPTION]... FILE... -- COMMAND...

A FUSE file system serves the files. It delays every read, and serves many reads at once. It is
mounted anew for each command, so nothing of it is in the page cache.
"""

import argparse
import fcntl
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


class Link:
    """The network to the storage, which all the mounts with one `traffic` file share.

    That file has a line for each read: when the link is free again, its size, and the file's path.
    """

    def __init__(self, traffic: str, bytes_per_second: float) -> None:
        self._traffic = traffic
        self._bytes_per_second = bytes_per_second

    def carry(self, size: int, path: str) -> None:
        with open(self._traffic, "a+b") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
            last = log.read().splitlines()[-1:]
            busy_until = float(last[0].split()[0]) if last else 0
            done = max(time.time(), busy_until) + size / self._bytes_per_second
            log.write(f"{done} {size} {path}\n".encode())
        time.sleep(max(0, done - time.time()))


class SlowFiles(mfusepy.Operations):  # type: ignore[misc]
    """The files are named by their numbers."""

    use_ns = True

    def __init__(self, paths: Sequence[str], delay: float, link: Link | None) -> None:
        self._paths = paths
        self._link = link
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
            "st_ctime": status.st_ctime_ns,
        }

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        time.sleep(self._delay)
        data = os.pread(self._descriptors[int(path[1:])], size, offset)
        if self._link:
            self._link.carry(len(data), self._paths[int(path[1:])])
        return data


def main(*words: str) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0, help="of each read, in milliseconds")
    parser.add_argument("--traffic", help="a file in which to count the reads")
    parser.add_argument("--megabytes-per-second", type=float, default=float("inf"))
    parser.add_argument("paths", nargs="+")
    options = parser.parse_args(words[: words.index("--")])
    paths, command = options.paths, words[words.index("--") + 1 :]
    link = Link(options.traffic, options.megabytes_per_second * 1e6) if options.traffic else None
    directory = Path(tempfile.mkdtemp())
    server = os.fork()
    if server == 0:
        files = SlowFiles(paths, options.delay / 1000, link)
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
