"""Compiles what is installed. pip would use one core, and uv would visit the base too."""

from __future__ import annotations

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Iterator, Mapping

from fatsqsh.guest.installing.packages import Python, Record

# Like pip, it passes over files that do not compile.
_WORKER = """
import compileall, os
while message := os.read(0, 8192):
    path, directory = os.fsdecode(message).split("\\0")
    compileall.compile_file(path, directory, force=True, quiet=2)
"""
_SOURCES_FOR_A_WORKER = 50  # fewer are not worth the start of another Python
_POLL_SECONDS = 0.2


class Compiler:
    """Processes of the job's Python, which take sources from one queue. Leaving waits for them."""

    def __init__(self, env: Mapping[str, str], most_workers: int) -> None:
        self._env = env
        self._most_workers = most_workers
        self._workers: list[subprocess.Popen[bytes]] = []
        self._count = 0
        # This kind of socket gives each message, whole, to one of its readers.
        self._queue, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._queue.settimeout(1)

    def add(self, source: str, final_path: str = "") -> None:
        """`final_path` is for tracebacks, if the source is going to be moved."""
        message = os.fsencode(f"{source}\0{os.path.dirname(final_path or source)}")
        self._count += 1
        self._start_worker_if_needed()
        while True:
            with suppress(socket.timeout):
                self._queue.send(message)
                return
            self._require_no_crash()

    def _start_worker_if_needed(self) -> None:
        running = len(self._workers)
        if running < self._most_workers and self._count > running * _SOURCES_FOR_A_WORKER:
            command = ["python3", "-SB", "-X", "utf8", "-W", "ignore", "-c", _WORKER]
            worker = subprocess.Popen(command, stdin=self._far_end.fileno(), env=self._env, cwd="/")
            self._workers.append(worker)

    def _require_no_crash(self) -> None:
        for worker in self._workers:
            if worker.poll():
                raise OSError(f"compiling bytecode failed with status {worker.returncode}")

    def __enter__(self) -> Compiler:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.close()
        self._far_end.close()
        for worker in self._workers:
            worker.wait()
        self._require_no_crash()


@contextmanager
def compiling(python: Python, env: Mapping[str, str], workers: int) -> Iterator[None]:
    """Compile each package that is installed within the block, while the next ones are."""
    before = python.records()
    compiled: dict[str, object] = {}  # each source's version at that time
    has_ended = threading.Event()

    def follow() -> None:
        seen = set(before)
        with Compiler(env, workers) as compiler:
            while not has_ended.wait(_POLL_SECONDS):
                for source in _new_sources(python, seen):
                    version = _version(source)
                    if version and source not in compiled:
                        compiled[source] = version
                        compiler.add(source)

    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(follow)
        try:
            yield
        finally:
            has_ended.set()
    follower.result()
    with Compiler(env, workers) as compiler:
        for record in python.records() - before:
            for source in record.sources():
                # Two packages may ship the same file, and the later one replaces it.
                if _version(source) not in (None, compiled.get(source)):
                    compiler.add(source)


def _new_sources(python: Python, seen: set[Record]) -> list[str]:
    sources = []
    with suppress(OSError):  # the installer is moving files, and we will look again
        for record in python.records() - seen:
            # Installers write this file after the package's own.
            if record.path.with_name("INSTALLER").exists():
                sources += record.sources()
                seen.add(record)
    return sources


def _version(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
