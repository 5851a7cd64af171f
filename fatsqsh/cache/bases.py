"""Imported base images. Each is named by its digest, so none is ever replaced under a reader."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.directory import Cache, read_record, write_record
from fatsqsh.cache.entry import Entry, peek
from fatsqsh.cache.layout import BASE, Area, Slot
from fatsqsh.cache.marks import use
from fatsqsh.core.context import once_per_call
from fatsqsh.core.files import modified, names_in
from fatsqsh.core.records import Record
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import Settings, digest
from fatsqsh.core.units import HOUR


class Tag(Record):
    """What a tag pointed to when its registry last answered."""

    digest: str | None = None  # of the image for our architecture
    listed: str | None = None  # what the tag itself names: that image, or an index of several


class Import(NamedTuple):
    slot: Slot
    entry: Entry


class Imports:
    """The imports of one image name for one architecture."""

    def __init__(self, cache: Cache, image: RegistryImage, arch: str) -> None:
        self.cache = cache
        self.name = digest([image.identity(), arch])
        self.was_asked_about = False  # whether this call has turned to the registry
        self._answer: Tag | None = None  # this call's, which a read-only cache cannot record

    def slot(self, image_digest: str | None) -> Slot:
        return self.cache.base(f"{self.name}-{digest(image_digest)}")

    def last_seen(self) -> Tag:
        """Times out if the file system hangs."""
        return self.cache.with_timeout(self._read_tag)

    def begin_question(self) -> None:
        """Drop this call's earlier answer, since another call may have recorded a later one."""
        self.was_asked_about = True
        self._answer = None

    def note(self, tag: Tag) -> None:
        """Record what the tag points to now. Times out if the file system hangs."""
        self._answer = tag

        def write() -> None:
            with suppress(OSError):
                path = self.cache.record(Area.BASES, self.name)
                # Prune goes by the record's date, so an unchanged record is renewed at times.
                if read_record(Tag, path) != tag or abs(time.time() - modified(path)) > HOUR:
                    write_record(self.cache, path, tag)

        self.cache.with_timeout(write)

    def keep_record(self) -> None:
        """Spare the record from prune, while it alone says that an image is outdated."""
        with suppress(OSError):
            self.cache.with_timeout(lambda: os.utime(self.cache.record(Area.BASES, self.name)))

    def exist(self) -> bool:
        return bool(self._slots())

    def best(self, image_digest: str | None = None) -> Import | None:
        """The import of this digest or the last known one, or the newest if none is known.

        An import of an earlier digest is never returned: the tag now names a different image.
        """
        if image_digest := image_digest or self._read_tag().digest:
            slots = [self.slot(image_digest)]
        else:
            slots = sorted(self._slots(), key=lambda slot: -modified(slot.path))
        for slot in slots:
            entry = use(self.cache, slot)
            if entry:
                return Import(slot, entry)
        return None

    def _slots(self) -> list[Slot]:
        names = map(Path, names_in(self.cache.area(Area.BASES)))
        ours = [name for name in names if name.match(f"{self.name}-*.sqsh")]
        return [self.cache.base(name.stem) for name in ours]

    def _read_tag(self) -> Tag:
        return self._answer or read_record(Tag, self.cache.record(Area.BASES, self.name))


def imports_named(cache: Cache, image: RegistryImage) -> list[Import]:
    """Of every digest and architecture, the newest first. This does not count as a use."""
    found = []
    for name in names_in(cache.area(Area.BASES)) if cache.exists() else ():
        if match := BASE.pattern.fullmatch(name):
            slot = cache.base(match["name"])
            with suppress(PermissionError):
                if (entry := peek(slot)) and entry.stamp.image == str(image):
                    found.append(Import(slot, entry))
    return sorted(found, key=lambda one: -modified(one.slot.path))


@once_per_call
def imports_of(settings: Settings, image: RegistryImage, arch: str) -> Imports:
    """One object for a whole call, so that what it has learnt of the tag is not lost."""
    return Imports(Cache.of(settings), image, arch)
