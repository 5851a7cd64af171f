"""Imported base images. Each is named by its digest, so none is ever replaced under a reader."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache.directory import Cache, read_record, write_record
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Area, Slot
from fatsqsh.cache.marks import use
from fatsqsh.core.files import modified, names_in
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import digest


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
        """The tag's last recorded digest. Times out if the file system hangs."""
        return self.cache.with_timeout(self._read_tag)

    def note_digest(self, image_digest: str | None) -> None:
        """Record the digest that the tag has now. Times out if the file system hangs."""

        def write() -> None:
            with suppress(OSError):
                write_record(self.cache, self.cache.tag(self.name), _Tag(image_digest))

        self.cache.with_timeout(write)

    def best(self) -> Import | None:
        """The import of the last known digest, or the newest if none is known.

        An import of an earlier digest is never returned: the tag now names a different image.
        """
        if image_digest := self._read_tag().digest:
            slots = [self.slot(image_digest)]
        else:
            names = names_in(self.cache.area(Area.BASES))
            ours = [
                name.removesuffix(".sqsh") for name in names if name.startswith(f"{self.name}-")
            ]
            slots = sorted(map(self.cache.base, ours), key=lambda slot: -modified(slot.path))
        for slot in slots:
            entry = use(self.cache, slot)
            if entry:
                return Import(slot, entry)
        return None

    def _read_tag(self) -> TagCheck:
        path = self.cache.tag(self.name)
        return TagCheck(read_record(_Tag, path).digest, modified(path))
