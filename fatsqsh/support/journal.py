"""One build's log, of a limited size, and the seconds that each of its steps took."""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress

# A log keeps so many bytes of its start, and so many of its end.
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
        # The write is outside the lock, since a file system that hangs would keep it for ever.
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
            # A thread that is still unwinding must not write to a number that has been reused.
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
    with suppress(OSError):  # a log that cannot be written fails no build
        os.write(descriptor, data)
