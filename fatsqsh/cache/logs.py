"""The logs of builds."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.layout import Area, Cache, modified, remove
from fatsqsh.support import report
from fatsqsh.support.errors import Failure
from fatsqsh.support.journal import END_KEPT, START_KEPT, gap


class BuildLog:
    """The log of one attempt. Every method gives up on a file system that does not answer."""

    def __init__(self, cache: Cache, key: str) -> None:
        self._cache = cache
        self.path = cache.new_log(key)

    def open(self) -> int:
        """A descriptor for `report.recording`."""
        flags = os.O_EXCL | os.O_APPEND
        return self._cache.with_timeout(lambda: self._cache.open(self.path, flags))

    def end_with(self, text: str) -> None:
        """Add the last words of a failed build, while this log is still being recorded."""
        self._cache.with_timeout(lambda: report.log(text))

    def discard(self) -> None:
        self._cache.with_timeout(lambda: remove(self.path))

    def publish(self, name: str) -> None:
        """Make it the log of the image in the slot `name`. The image does not depend on it."""
        with suppress(OSError, Failure):
            self._cache.with_timeout(lambda: os.rename(self.path, self._cache.log(name)))


def text_of_log(path: Path) -> str:
    """Earlier releases wrote logs of any size. Of such a log, the start and the end."""
    with open(path, "rb") as file:
        middle = os.fstat(file.fileno()).st_size - START_KEPT - END_KEPT
        data = file.read(START_KEPT)
        if middle > END_KEPT:  # our own logs pass the limit by a line or two
            file.seek(middle, os.SEEK_CUR)
            data += b"\n" + gap(f"{middle:,} bytes")
        data += file.read(2 * END_KEPT)
    return data.decode(errors="replace")


def latest_log(cache: Cache, key: str) -> Path | None:
    """The log of the last attempt, whether or not it succeeded."""
    logs = cache.area(Area.LOGS).glob(f"{key}.*log")
    build_logs = [log for log in logs if not log.name.endswith(".sbatch.log")]
    build_logs += cache.area(Area.STACKS).glob(f"{key}.log")
    return max(build_logs, key=modified, default=None)
