"""Keeps the layers that an import downloaded, so that the next tag downloads only its new ones.

They lie in the cache and not in Enroot's own, since the next import may run on any node. Each is a
file of its import: it has that import's readers, and prune removes the two together.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.layout import Area, Slot
from fatsqsh.core import tasks
from fatsqsh.core.files import remove
from fatsqsh.core.units import MIB

_SHA256 = re.compile(r"[0-9a-f]{64}")


class RegistryLayers:
    def __init__(self, cache: Cache, runtime: str, downloads: Path) -> None:
        """`downloads` is where `runtime` looks for each layer, under its SHA-256."""
        self._cache = cache
        self._runtime = runtime
        self._downloads = downloads
        self._lent: dict[str, Path] = {}

    def lend(self) -> None:
        """Link each layer that all the new import's readers can read into `downloads`."""
        self._downloads.mkdir(parents=True, exist_ok=True)
        for file in self._cache.area(Area.BASES).glob(f"*.{self._runtime}-*"):
            sha256 = file.name.rpartition("-")[2]
            with suppress(OSError):
                is_readable = self._cache.is_as_readable([file]) and os.access(file, os.R_OK)
                if is_readable and _SHA256.fullmatch(sha256):
                    (self._downloads / sha256).symlink_to(file)
                    self._lent[sha256] = file

    def withdraw(self) -> None:
        """Have the runtime download all again, in case a layer is damaged or has been pruned."""
        for sha256 in self._lent:
            if (self._downloads / sha256).is_symlink():
                remove(self._downloads / sha256)

    def keep(self, base: Slot) -> None:
        """Store the new downloads as files of `base`, as far as there is room to spare."""
        with suppress(OSError):
            room_for_a_build = 2 * base.path.stat().st_size
            for file in filter(_is_a_new_layer, self._downloads.iterdir()):
                space = self._cache.space()
                if not space.total or space.free > file.stat().st_size + room_for_a_build:
                    if suspect := self._lent.get(file.name):
                        remove(suspect)
                    self._store(file, self._cache.registry_layer(base, self._runtime, file.name))

    def _store(self, file: Path, target: Path) -> None:
        temporary = self._cache.temporary("file")
        try:
            with open(file, "rb") as source, open(self._cache.open(temporary), "wb") as copy:
                while data := source.read(8 * MIB):
                    tasks.checkpoint()
                    copy.write(data)
                copy.flush()
                os.fsync(copy.fileno())
            os.rename(temporary, target)
        finally:
            remove(temporary)


def _is_a_new_layer(file: Path) -> bool:
    """Leaves out manifests, which are JSON: skopeo would write to one through its link."""
    if file.is_symlink() or not _SHA256.fullmatch(file.name):
        return False
    with open(file, "rb") as opened:
        return opened.read(1) != b"{"
