"""A file that one thread reads while another is still downloading it."""

from __future__ import annotations

import io
import threading
from pathlib import Path
from typing import Any, BinaryIO

from fatsqsh.support import tasks
from fatsqsh.support.units import MIB


class StartedOver(Exception):
    """The server did not resume, so what was read may be of another file."""


class Arriving:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_started_over = False
        self.is_complete = False
        self.news = threading.Event()
        path.touch()

    def writer(self) -> BinaryIO:
        return io.BufferedWriter(_Writer(self))

    def reader(self) -> BinaryIO:
        """At the end of what has arrived, it waits for more."""
        return io.BufferedReader(_Reader(self), MIB)

    def complete(self) -> None:
        self.is_complete = True
        self.news.set()

    def wait_for_news(self) -> None:
        self.news.wait(tasks.TICK)
        self.news.clear()
        tasks.checkpoint()


class _Writer(io.FileIO):
    def __init__(self, arriving: Arriving) -> None:
        super().__init__(arriving.path, "w")
        self._arriving = arriving
        self._has_written = False

    def write(self, data: Any) -> int:
        self._has_written = True
        count = super().write(data)
        self._arriving.news.set()
        return count

    def truncate(self, size: int | None = None) -> int:
        if self._has_written:
            self._arriving.has_started_over = True
        return super().truncate(size)


class _Reader(io.FileIO):
    def __init__(self, arriving: Arriving) -> None:
        super().__init__(arriving.path)
        self._arriving = arriving

    def readinto(self, buffer: Any) -> int:
        while True:
            was_complete = self._arriving.is_complete
            count = super().readinto(buffer)
            if self._arriving.has_started_over:
                raise StartedOver
            if count or was_complete:
                return count or 0
            self._arriving.wait_for_news()
