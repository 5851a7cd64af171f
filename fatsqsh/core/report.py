"""Reports the work in progress: to the caller's listener, and to the build's log.

All text for the listener and the log passes through this module, which masks its secrets.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from fatsqsh.core import context
from fatsqsh.core.context import Outcome, mask
from fatsqsh.core.units import show_duration

# The bytes that a long log keeps of its start and of its end.
START_KEPT = 8 << 20
END_KEPT = 2 << 20


class Journal:
    def __init__(self, descriptor: int) -> None:
        self.steps: dict[str, float] = {}
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._start_size = 0
        self._end: deque[bytes] = deque()  # held in memory until the log is closed
        self._end_size = 0
        self._lines_left_out = 0

    def add(self, line: bytes) -> None:
        # Write outside the lock: on a hung file system the lock would never be released.
        with self._lock:
            if self._start_size >= START_KEPT:
                self._add_to_end(line)
                return
            self._start_size += len(line)
        _write(self._descriptor, line)

    def _add_to_end(self, line: bytes) -> None:
        self._end.append(line)
        self._end_size += len(line)
        while self._end_size > END_KEPT:
            self._end_size -= len(self._end.popleft())
            self._lines_left_out += 1

    def close(self) -> None:
        with self._lock:
            descriptor = self._descriptor
            # A thread that is still unwinding must not write to a reused descriptor number.
            self._descriptor = -1
            end = b"".join(self._end)
        if self._lines_left_out:
            _write(descriptor, gap(f"{self._lines_left_out:,} lines"))
        if end:
            _write(descriptor, end)
        with suppress(OSError):
            os.close(descriptor)


def gap(amount: str) -> bytes:
    """The line that stands for the middle of a long log."""
    kept = f"its first {START_KEPT >> 20} MiB and its last {END_KEPT >> 20} MiB"
    return f"[{amount} left out: a log keeps {kept}]\n".encode()


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):  # a failed write to the log must not fail the build
        os.write(descriptor, data)


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextmanager
def recording(descriptor: int) -> Iterator[Journal]:
    """Log to `descriptor` within the block, and close it afterwards."""
    journal = Journal(descriptor)
    token = _journal.set(journal)
    try:
        yield journal
    finally:
        _journal.reset(token)
        journal.close()


def log(text: str) -> None:
    """Write to the build's log, but not to the listener. Errors in writing are ignored."""
    if journal := _journal.get():
        line = f"{time.strftime('%T')} {mask(text)}\n"
        journal.add(line.encode(errors="replace"))


def note(text: str) -> None:
    log(text)
    context.listener().note(mask(text))


def printed(line: str) -> None:
    context.listener().printed(mask(line))


def relay(line: str) -> None:
    context.listener().relay(mask(line))


def progress(step: str, done: int, total: int | None) -> None:
    context.listener().advanced(mask(step), done, total)


@contextmanager
def step(name: str) -> Iterator[None]:
    log(f"== {name}")
    context.listener().began(mask(name))
    start = time.monotonic()
    outcome = Outcome.STOPPED
    try:
        yield
        outcome = Outcome.DONE
    except Exception:
        outcome = Outcome.FAILED
        raise
    finally:
        seconds = time.monotonic() - start
        if journal := _journal.get():
            journal.steps[name] = round(journal.steps.get(name, 0) + seconds, 3)
        log(f"== {name}: {outcome} {show_duration(seconds)}")
        context.listener().ended(mask(name), outcome, seconds)


def seconds_in(*steps: str) -> float:
    journal = _journal.get()
    if journal is None:
        return 0
    return sum(journal.steps.get(name, 0) for name in steps)
