"""The directories of `RUN --mount=type=cache`. Each is unpacked and stored once in a build."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake import build_caches
from fatsqsh.bake.leaks import file_system_time
from fatsqsh.bake.stack import Stack
from fatsqsh.cache.claim import one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import CACHE_MOUNT, versions_of_build_cache
from fatsqsh.cache.marks import take
from fatsqsh.core import report
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import digest


class _Directory(NamedTuple):
    id: str
    path: Path
    made: int  # as a change time, in nanoseconds


class CacheMounts:
    def __init__(self, stack: Stack) -> None:
        self._runner = stack.runner
        self._cache = stack.cache
        self._is_kept = stack.builds_layers and not stack.runner.request.settings.is_private
        self._directories: dict[str, _Directory] = {}

    def directory(self, id: str, seed: object, fill: Callable[[Path], None]) -> Path:
        """`fill` makes it if nothing is stored, with the contents that `seed` identifies."""
        # Nothing checks what a command takes from it, so users do not share one.
        identity = digest([id, seed, self._runner.request.arch, os.geteuid()])
        key = CACHE_MOUNT + identity[len(CACHE_MOUNT) :]
        if key not in self._directories:
            path = self._runner.work / key / "cache"
            path.parent.mkdir(exist_ok=True)
            with report.step("unpack cache mounts"):
                if not path.exists() and not build_caches.restore(
                    self._runner, self._cache, key, path
                ):
                    fill(path)
            self._directories[key] = _Directory(id, path, file_system_time(path.parent))
        return self._directories[key].path

    def store_changed(self) -> None:
        for key, directory in self._directories.items() if self._is_kept else ():
            if not _has_changed(directory):
                continue
            try:
                with report.step("pack cache mounts"):
                    store = partial(
                        build_caches.store, self._runner, key=key, directory=directory.path
                    )
                    name = self._cache.wheels(key).name
                    self._drop_earlier(key, one_at_a_time(self._cache, name, lambda: None, store))
            except (Failure, OSError) as error:  # the image is complete without it
                report.note(f"not keeping the cache mount {directory.id}: {error}")

    def _drop_earlier(self, key: str, stored: Entry) -> None:
        """One that more users may read stays, since a build for them cannot use `stored`."""
        mode = stored.path.stat().st_mode
        for slot in versions_of_build_cache(self._cache, key):
            with suppress(OSError):
                if slot.path != stored.path and not slot.path.stat().st_mode & ~mode:
                    take(self._cache, slot, lambda: True)


def _has_changed(directory: _Directory) -> bool:
    """A file that is removed changes the time of its directory."""
    for parent, _, names in os.walk(directory.path):
        for name in (".", *names):
            if os.lstat(f"{parent}/{name}").st_ctime_ns > directory.made:
                return True
    return False
