"""Observes which files and directories of the source the steps open, for the key of --live.

inotify reports every program's opens, on any mount. Access times would miss them all on a disk that
is mounted with `noatime`, and would miss a copy that is made as a reflink.
"""

from __future__ import annotations

import os
import select
import struct
import threading
from contextlib import suppress
from pathlib import Path

from fatsqsh.core import kernel

_OPENED = 0x20
_MOVED_AWAY = 0x40
_EVENTS_WERE_LOST = 0x4000
_EVENT = struct.Struct("iIII")  # the watch, the kind of event, a cookie, the length of the name
_BUFFER_SIZE = 1 << 16


class OpenedFiles:
    """Watches the directories that exist now. `stop` says what has been opened in them since."""

    def __init__(self, top: Path) -> None:
        self._directories: dict[int, str] = {}  # by watch
        self._opened: set[str] = set()
        self._is_complete = False
        self._is_stopping = threading.Event()
        # The kernel queues only some thousands of events, so they are taken as they come.
        self._reader = threading.Thread(target=self._read_events, daemon=True)
        directories = [directory for directory, _, _ in os.walk(top)]
        with suppress(OSError):  # the node's limit of watches may be too low
            self._inotify = kernel.new_inotify()
            for directory in directories:
                watch = kernel.watch(self._inotify, directory, _OPENED | _MOVED_AWAY)
                self._directories[watch] = os.path.relpath(directory, top)
            self._is_complete = self._reports_an_open(top)
        if self._is_complete:
            self._reader.start()

    def stop(self) -> list[str] | None:
        """Paths from the top, which is itself ".". None if some may have gone unobserved."""
        self._is_stopping.set()
        if self._reader.is_alive():
            self._reader.join()
        return sorted(self._opened) if self._is_complete else None

    def _reports_an_open(self, top: Path) -> bool:
        """Some file systems accept a watch and then report nothing."""
        os.listdir(top)
        return bool(select.select([self._inotify], [], [], 0)[0])

    def _read_events(self) -> None:
        while True:
            is_last_look = self._is_stopping.is_set()
            if select.select([self._inotify], [], [], 0 if is_last_look else 0.02)[0]:
                self._record(os.read(self._inotify, _BUFFER_SIZE))
            elif is_last_look:
                return

    def _record(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, kind, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            if kind & _EVENTS_WERE_LOST:
                self._is_complete = False
            else:
                self._opened.add(os.path.normpath(os.path.join(self._directories[watch], name)))
