"""Lets one process at a time do a piece of work, also where `flock` succeeds on every node at once.

The holder has a `flock`, and beside it a numbered claim file that it rewrites as a heartbeat. A
waiter that has itself watched the heartbeat stand still takes over by creating the next number: no
clocks are compared, and of many waiters only one can create it. Claims only save work. Publishing
is safe without them.
"""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fatsqsh.cache.directory import Cache, read_record
from fatsqsh.cache.layout import Area
from fatsqsh.core import context, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, Superseded
from fatsqsh.core.files import has_ended, names_in, remove, this_process, unique
from fatsqsh.core.records import Record, to_json
from fatsqsh.core.units import show_duration

T = TypeVar("T")

# In seconds.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1
_PAUSE_WORTH_A_NOTE = 0.1
_LONGEST_HEARTBEAT = 2
_LONGEST_RELEASE = 5


class Holder(Record):
    """The content of a claim file. All fields are blank while the file is being created."""

    host: str = ""
    pid: int = 0
    job: str = ""
    since: float = 0
    process: str = ""  # see `this_process` in core/files.py
    token: str = ""  # tells two claims of one process apart
    beat: str = ""

    def __str__(self) -> str:
        if not self.host:
            return "another process"
        if self.job:
            return f"{self.host} (job {self.job})"
        return f"{self.host} (pid {self.pid})"


def one_at_a_time(
    cache: Cache, name: str, look: Callable[[], T | None], make: Callable[[Claim], T]
) -> T:
    """Return the result of `look`, or if there is none, call `make` under the claim `name`.

    Other callers wait and repeat `look`, for at most the cache's `lock_timeout`.
    """
    deadline = time.monotonic() + cache.lock_timeout
    while True:
        with _releasing(Claim(cache, name)) as claim:
            found = _win_or_find(claim, look, deadline)
            if found:
                return found
            with suppress(Superseded):
                return look() or make(claim)
            report.note(f"another builder has taken over {name}")


def _win_or_find(claim: Claim, look: Callable[[], T | None], deadline: float) -> T | None:
    """Wait until `look` has a result and return it, or until we win the claim and return None."""
    cache = claim.cache
    pause = _FIRST_PAUSE
    announced = ""
    while not cache.with_timeout(claim.try_to_win):
        found = look()
        if found:
            return found
        rival = str(claim.rival)
        if time.monotonic() >= deadline:
            waited = show_duration(cache.lock_timeout)
            raise Failure(Cause.LOCK_TIMEOUT, f"waited {waited} for {rival}; see --lock-timeout")
        if rival != announced and pause > _PAUSE_WORTH_A_NOTE:
            report.note(f"waiting for {rival}, which holds {claim.name}")
            announced = rival
        pause = min(pause * 1.5, _LONGEST_PAUSE, cache.takeover_after / 5)
        tasks.sleep(pause)
    return None


@contextmanager
def _releasing(claim: Claim) -> Iterator[Claim]:
    try:
        yield claim
    finally:
        # In a task, so that a file system which hangs cannot keep the caller from its answer.
        with tasks.Task(claim.release, grace=min(claim.cache.timeout, _LONGEST_RELEASE)):
            pass


class Claim:
    def __init__(self, cache: Cache, name: str) -> None:
        self.cache = cache
        self.name = name
        self.rival = Holder()  # the claim's holder at our last try
        self._rival_number: int | None = None
        self._rival_unchanged_since = 0.0
        self._number = 0  # of our claim file; 0 while we have none
        self._holder = Holder(
            host=socket.gethostname(),
            pid=os.getpid(),
            job=context.environ().get("SLURM_JOB_ID", ""),
            since=int(time.time()),
            process=this_process(),
            token=unique(),
        )
        self._flock = ExitStack()
        self._released = threading.Event()
        self._file_guard = threading.Lock()  # keeps the heartbeat and the release apart

    def try_to_win(self) -> bool:
        highest = max(self._numbers(), default=0)
        abandoned = self._is_abandoned(highest)
        if highest and not abandoned:
            return False
        # A suspended holder keeps its flock, so a takeover goes ahead without it.
        if (self._try_flock() or abandoned) and self._create(highest + 1):
            self._number = highest + 1
            if self.is_held():
                self._remove_staged_files()
                threading.Thread(target=self._beat, daemon=True).start()
                return True
        self._let_go()
        return False

    def is_held(self) -> bool:
        """Whether nobody has taken over. A claim file that a cleaner removed is put back."""
        with self._file_guard:
            if self._released.is_set():
                return False
            if max(self._numbers(), default=0) > self._number:
                return False
            return self._is_ours() or self._create(self._number)

    def release(self) -> None:
        self._released.set()
        with self._file_guard:
            if self._number and self._is_ours():
                for number in self._numbers():
                    if number < self._number:
                        remove(self._path(number))
            self._let_go()

    def _path(self, number: int) -> Path:
        return self.cache.claim(self.name, number)

    def _numbers(self) -> list[int]:
        names = names_in(self.cache.claims(self.name))
        suffixes = [name.removeprefix("claim.") for name in names]
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def _is_abandoned(self, number: int) -> bool:
        """Whether the holder of claim `number` has exited, or its heartbeat has stopped."""
        rival = Holder()
        if number:
            rival = read_record(Holder, self._path(number))
        if number != self._rival_number or rival != self.rival:
            self.rival = rival
            self._rival_number = number
            self._rival_unchanged_since = time.monotonic()
        silence = time.monotonic() - self._rival_unchanged_since
        return silence >= self.cache.takeover_after or has_ended(rival.process)

    def _let_go(self) -> None:
        if self._number and self._is_ours():
            remove(self._path(self._number))
        self._number = 0
        self._flock.close()

    def _is_ours(self) -> bool:
        return read_record(Holder, self._path(self._number)).token == self._holder.token

    def _try_flock(self) -> bool:
        """False only if another process has the flock. Without flock, claim files do the work."""
        from filelock import FileLock, Timeout

        path = self.cache.flock(self.name)
        self.cache.mkdir(path.parent)
        try:
            os.close(self.cache.open(path, flags=0))
        except PermissionError:  # its creator has not widened its mode yet, or crashed before
            return True
        lock = FileLock(path, thread_local=False, blocking=False, fallback_to_soft=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except (OSError, NotImplementedError):  # this file system has no flock
            return True
        self._flock.callback(lock.release)
        return True

    def _create(self, number: int) -> bool:
        try:
            descriptor = self.cache.open(self._path(number))
        except FileExistsError:
            return False
        try:
            self._write(descriptor, beat=0)
        except OSError:
            remove(self._path(number))
            raise
        return True

    def _write(self, descriptor: int, beat: int) -> None:
        # The record has a fixed length and takes one write, so that no reader sees half of it. NFS
        # shows it to other nodes when the file is closed.
        holder = replace(self._holder, beat=f"{beat:012}")
        with open(descriptor, "wb") as file:
            file.write(json.dumps(to_json(holder)).encode())

    def _beat(self) -> None:
        interval = min(_LONGEST_HEARTBEAT, self.cache.takeover_after / 6)
        beat = 0
        while not self._released.wait(interval):
            beat += 1
            with suppress(OSError):
                if not self.is_held():
                    return
                self._write_heartbeat(beat)

    def _write_heartbeat(self, beat: int) -> None:
        with self._file_guard:
            if not self._released.is_set():
                descriptor = os.open(self._path(self._number), os.O_WRONLY | os.O_NOFOLLOW)
                self._write(descriptor, beat)

    def _remove_staged_files(self) -> None:
        """Remove the previous holder's unfinished files, so that it cannot publish if it wakes."""
        directory = self.cache.area(Area.UNFINISHED)
        for name in names_in(directory):
            if name.startswith(f"{self.name}."):
                remove(directory / name)
