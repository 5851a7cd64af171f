"""Lets one process at a time do a piece of work, also where `flock` succeeds on every node at once.

The holder has a `flock`, and beside it a numbered claim file that it rewrites as a heartbeat. A waiter that has
itself watched the heartbeat stand still takes over by creating the next number: no clocks are compared, and of many
waiters only one can create it. Claims only save work. Publishing is safe without them.
"""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from fatsqsh.cache.files import read_json
from fatsqsh.cache.layout import Cache, names_in, remove, unique
from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Settings
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure, Superseded
from fatsqsh.support.owner import has_ended, this_process
from fatsqsh.support.units import show_duration

T = TypeVar("T")


def one_at_a_time(
    cache: Cache,
    name: str,
    settings: Settings,
    look: Callable[[], T | None],
    make: Callable[[Claim], T],
) -> T:
    """What `look` finds, or else what `make` makes under the claim `name`. Everyone else waits and looks."""
    end = time.monotonic() + settings.lock_timeout
    while True:
        with _claim(cache, name, settings.takeover_after) as claim:
            pause, awaited = 0.05, None
            while not cache.with_timeout(claim.try_to_win):
                if found := look():
                    return found
                if time.monotonic() >= end:
                    waited = show_duration(settings.lock_timeout)
                    raise Failure(
                        Cause.LOCK_TIMEOUT, f"waited {waited} for {claim.rival}; see --lock-timeout"
                    )
                if awaited != claim.rival and pause > 0.1:
                    report.note(f"waiting for {(awaited := claim.rival)}, which holds {name}")
                tasks.sleep(pause := min(pause * 1.5, 1, settings.takeover_after / 5))
            with suppress(Superseded):
                return look() or make(claim)
            report.note(f"another builder has taken over {name}")


def claim_numbers(directory: Path) -> list[int]:
    numbers = (name.removeprefix("claim.") for name in names_in(directory))
    return sorted(int(number) for number in numbers if number.isdecimal())


def describe(holder: dict[str, Any]) -> str:
    if "host" not in holder:
        return "another process"
    return f"{holder['host']} ({'job ' + str(holder['job']) if holder.get('job') else 'pid ' + str(holder.get('pid'))})"


class Claim:
    def __init__(self, cache: Cache, name: str, takeover_after: float) -> None:
        self.cache, self.name, self.takeover_after = cache, name, takeover_after
        self.directory = cache.root / "locks" / name
        self.number = 0
        self.rival = describe({})
        self._holder_info = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "job": context.environ().get("SLURM_JOB_ID", ""),
            "since": int(time.time()),
            "process": this_process(),
            "token": unique(),
        }
        self._flock: Any = None
        self._watched: tuple[object, float] = (None, 0)
        self._released, self._beating = threading.Event(), threading.Lock()

    def _path(self, number: int) -> Path:
        return self.directory / f"claim.{number}"

    def try_to_win(self) -> bool:
        top = max(claim_numbers(self.directory), default=0)
        holder = read_json(self._path(top)) if top else {}
        self.rival = describe(holder)
        if self._watched[0] != (top, holder):
            self._watched = ((top, holder), time.monotonic())
        abandoned = time.monotonic() - self._watched[1] >= self.takeover_after or has_ended(
            holder.get("process", "")
        )
        if top and not abandoned:
            return False
        # A suspended holder keeps its flock, so a takeover goes ahead without it.
        if (self._try_flock() or abandoned) and self._create(top + 1):
            self.number = top + 1
            if self.is_held():
                self._remove_staged_files()
                threading.Thread(target=self._beat, daemon=True).start()
                return True
        self._let_go()
        return False

    def is_held(self) -> bool:
        """Whether nobody has taken over. A claim file that a cleaner removed is put back."""
        with self._beating:
            if (
                self._released.is_set()
                or max(claim_numbers(self.directory), default=0) > self.number
            ):
                return False
            return self._is_ours() or self._create(self.number)

    def release(self) -> None:
        self._released.set()
        with self._beating:
            if self.number and self._is_ours():
                for number in claim_numbers(self.directory):
                    if number < self.number:
                        remove(self._path(number))
            self._let_go()

    def _let_go(self) -> None:
        if self.number and self._is_ours():
            remove(self._path(self.number))
        self.number = 0
        if self._flock:
            self._flock.release()
            self._flock = None

    def _is_ours(self) -> bool:
        return read_json(self._path(self.number)).get("token") == self._holder_info["token"]

    def _try_flock(self) -> bool:
        from filelock import FileLock, Timeout

        self.cache.mkdir(self.directory)
        path = self.directory / "flock"
        os.close(self.cache.open(path, 0))
        lock = FileLock(path, thread_local=False, blocking=False, fallback_to_soft=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except (OSError, NotImplementedError):  # this file system has no flock
            return True
        self._flock = lock
        return True

    def _create(self, number: int) -> bool:
        try:
            descriptor = self.cache.open(self._path(number))
        except FileExistsError:
            return False
        try:
            self._write(descriptor, 0)
        except OSError:
            remove(self._path(number))
            raise
        return True

    def _write(self, descriptor: int, beat: int) -> None:
        # Of constant length and in one write. NFS shows it to others when the file is closed.
        with open(descriptor, "wb") as file:
            file.write(json.dumps({**self._holder_info, "beat": f"{beat:012}"}).encode())

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(min(2, self.takeover_after / 6)):
            beat += 1
            with suppress(OSError):
                if not self.is_held():
                    return
                with self._beating:
                    if not self._released.is_set():
                        self._write(
                            os.open(self._path(self.number), os.O_WRONLY | os.O_NOFOLLOW), beat
                        )

    def _remove_staged_files(self) -> None:
        """A predecessor that wakes up then has nothing left to publish."""
        for name in names_in(self.cache.root / "tmp"):
            if name.startswith(f"{self.name}."):
                remove(self.cache.root / "tmp" / name)


@contextmanager
def _claim(cache: Cache, name: str, takeover_after: float) -> Iterator[Claim]:
    claim = Claim(cache, name, takeover_after)
    try:
        yield claim
    finally:
        with tasks.Task(claim.release, grace=min(cache.timeout, 5)):
            pass
