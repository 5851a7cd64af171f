"""Imported base images. Each is named by its digest, so none is ever replaced under a reader."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.entry import Entry
from fatsqsh.cache.files import read_json, write_json
from fatsqsh.cache.layout import Cache, Slot, modified, names_in
from fatsqsh.cache.marks import use
from fatsqsh.model.key import digest
from fatsqsh.model.references import RegistryImage


class Imports:
    """The imports of one image name for one architecture."""

    def __init__(self, cache: Cache, image: RegistryImage, arch: str) -> None:
        self.cache = cache
        self.name = digest([image.identity(), arch])

    @property
    def _tag_file(self) -> Path:
        return self.cache.root / "base" / f"{self.name}.json"

    def slot(self, image_digest: str | None) -> Slot:
        return self.cache.part("base", f"{self.name}-{digest(image_digest)}")

    def last_digest(self) -> tuple[str | None, float]:
        """What the tag pointed to when it was last checked, and when that was."""
        return read_json(self._tag_file).get("digest"), modified(self._tag_file)

    def note_digest(self, image_digest: str) -> None:
        with suppress(OSError):
            write_json(self.cache, self._tag_file, {"digest": image_digest})

    def best(self) -> tuple[Slot, Entry] | None:
        """The import of the last known digest, or else the newest."""
        current = self.slot(self.last_digest()[0])
        files = [
            name for name in names_in(self.cache.root / "base") if name.startswith(f"{self.name}-")
        ]
        slots = [self.cache.part("base", name.removesuffix(".sqsh")) for name in files]
        for slot in sorted(slots, key=lambda slot: (slot != current, -modified(slot.path))):
            if entry := use(self.cache, slot):
                return slot, entry
        return None
