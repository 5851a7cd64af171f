"""Imported base images. Each is named by its digest, so none is ever replaced under a reader."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache.entry import Entry
from fatsqsh.cache.files import read_record, write_record
from fatsqsh.cache.layout import Area, Cache, Slot, modified, names_in
from fatsqsh.cache.marks import use
from fatsqsh.model.key import digest
from fatsqsh.model.references import RegistryImage


class TagCheck(NamedTuple):
    """What a tag pointed to when the registry was last asked, and when that was."""

    digest: str | None
    time: float


class Import(NamedTuple):
    slot: Slot
    entry: Entry


class _Tag(NamedTuple):
    digest: str | None = None


class Imports:
    """The imports of one image name for one architecture."""

    def __init__(self, cache: Cache, image: RegistryImage, arch: str) -> None:
        self.cache = cache
        self.name = digest([image.identity(), arch])

    def slot(self, image_digest: str | None) -> Slot:
        return self.cache.base(f"{self.name}-{digest(image_digest)}")

    def last_digest(self) -> TagCheck:
        """Gives up on a file system that does not answer."""
        return self.cache.with_timeout(self._read_tag)

    def note_digest(self, image_digest: str | None) -> None:
        """Gives up on a file system that does not answer."""

        def write() -> None:
            with suppress(OSError):
                write_record(self.cache, self.cache.tag(self.name), _Tag(image_digest))

        self.cache.with_timeout(write)

    def best(self) -> Import | None:
        """The import of the last known digest, or else the newest."""
        current = None
        if image_digest := self._read_tag().digest:
            current = self.slot(image_digest)
        slots = [
            self.cache.base(name.removesuffix(".sqsh"))
            for name in names_in(self.cache.area(Area.BASES))
            if name.startswith(f"{self.name}-")
        ]
        slots.sort(key=lambda slot: (slot != current, -modified(slot.path)))
        for slot in slots:
            entry = use(self.cache, slot)
            if entry:
                return Import(slot, entry)
        return None

    def _read_tag(self) -> TagCheck:
        path = self.cache.tag(self.name)
        return TagCheck(read_record(_Tag, path).digest, modified(path))
