"""Lists a cache's contents. Unknown names and symbolic links are ignored.

A cache may hold tens of thousands of files, so paths here are strings, which are much cheaper.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import layout
from fatsqsh.cache.claim import Holder
from fatsqsh.cache.directory import Cache, read_record
from fatsqsh.cache.entry import peek
from fatsqsh.cache.layout import SLOT_KINDS, STACK_PREFIX, Area, Kind, Name, Slot, key_of
from fatsqsh.cache.pins import Pin, all_pins
from fatsqsh.core.files import has_ended, modified
from fatsqsh.core.manifest import LowerImage
from fatsqsh.core.request import digest
from fatsqsh.core.units import DAY, HOUR

_CLOCKS_MAY_DIFFER = 600  # seconds, between a builder's node and the cache
_LONGEST_QUEUE = 30 * DAY
_STUB_IN_USE = 7 * DAY  # for so long after a rebuild, a new job may still be given the old stub

_CLAIM_OR_FLOCK = re.compile(r"claim\.(?P<number>\d+)|flock")
_KERNEL_ARCHIVE = re.compile(r".*\.(zip|part)")
_KEY_IN_NAME = re.compile(rf"(?:{Kind.SNAPSHOT}-|{Area.LOGS}/)?(?P<key>[0-9a-f]{{16}})(?:[.-].*)?")

_Listing = dict[str, os.DirEntry[str]]


class Lease(NamedTuple):
    cluster: str
    job: str
    time: float
    path: str


@dataclass(slots=True, eq=False)
class Item:
    """A unit of removal: an image with the files that belong to it, or a lone file."""

    kind: Kind
    name: str  # of its slot; for a lone file, its path within the cache
    size: int = 0
    last_use: float = 0  # 0 if there is nothing left to use
    mark_time: float = 0
    image_time: float | None = None  # None if it has no image, or no longer has one
    inode: int = 0  # of the image
    files: list[str] = field(default_factory=list)  # all but the image
    leases: list[Lease] = field(default_factory=list)
    pinned: bool = False
    busy: bool = False  # being built or written
    has_replaced_image: bool = False  # an earlier image lives on under its held link
    replaced_key: str = ""  # set on such an earlier image, to the name of its slot
    build: str = ""  # the id of such an earlier image
    lower_images: list[Item] = field(default_factory=list)  # the images below this one
    dependents: list[Item] = field(default_factory=list)  # the entries and layers that lie on it
    height: int = 0  # the length of the longest chain of dependents
    under_a_build: bool = False  # a build in progress may have it mounted
    uid: int | None = None  # of the user who made it
    image_name: str = ""  # of an import: its name in the registry

    @property
    def key(self) -> str:
        """The key that this belongs to. Empty for an item that keys may share, such as a layer."""
        match = _KEY_IN_NAME.fullmatch(key_of(self.replaced_key or self.name))
        return match["key"] if match else ""

    @property
    def keys_above(self) -> set[str]:
        """The keys of the entries that lie on this."""
        return {item.key for item in self.dependents if item.kind == Kind.IMAGE}


class Inventory:
    def __init__(self, cache: Cache) -> None:
        exists = cache.exists()  # first, because this call times out if the file system hangs
        self.now = cache.read_clock()
        self.items: dict[str, Item] = {}
        self.builds: dict[str, Holder] = {}  # the live claims, by name
        self.stale_paths: list[str] = []  # dead claims and idle directories, in order of removal
        self.pins: list[Pin] = []
        self.traps: list[str] = []  # of prunes that were killed
        self._cache = cache
        self._marks_of_replaced: dict[str, str] = {}  # their paths, by the name of the held link
        self._listings: dict[Area, _Listing] = {}
        if not exists:
            return
        self._root = str(cache.root)
        self._scan_locks()
        self._scan_entries()
        self._scan_bases_and_layers()
        self._scan_marks()
        self._scan_pins()
        self._scan_snapshots()
        self._copy_pins_and_leases_to_stacks()
        self._scan_held_links()
        self._scan_logs()
        self._scan_stubs()
        self._scan_kernels()
        self._scan_records()
        self._scan_unfinished_files()
        for item in self.items.values():
            if key_of(item.name) in self.builds:
                item.busy = True
            if (
                item.image_time is None
                and item.kind in SLOT_KINDS
                and not item.has_replaced_image
                and not item.replaced_key
            ):
                item.last_use = 0  # the image is gone, so its manifest and log expire at once
        self._merge_bare_keys()
        self._apply_pin_records()
        self._link_stacks()
        self._flag_images_under_builds()

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items.values())

    def images(self, *kinds: Kind) -> list[Item]:
        return [
            item
            for item in self.items.values()
            if item.image_time is not None and item.kind in kinds
        ]

    def replaced_images(self) -> list[Item]:
        return [item for item in self.items.values() if item.replaced_key]

    def _scan_locks(self) -> None:
        for _, directory in self._entries(layout.CLAIMS):
            files = []
            claims = {}
            for match, entry in _matching(_list(directory.path), _CLAIM_OR_FLOCK):
                files.append(entry.path)
                if match["number"]:
                    claims[int(match["number"])] = entry.path
            if claims:
                latest = claims[max(claims)]
                holder = read_record(Holder, latest)
                if not self._is_dead(holder.process, modified(latest)):
                    self.builds[directory.name] = holder
                    continue
            self.stale_paths += [*files, directory.path]

    def _scan_entries(self) -> None:
        for prefix, image, *others in (
            ("", layout.FAT_IMAGE, layout.FAT_MANIFEST),
            (STACK_PREFIX, layout.STACK, layout.STACK_MANIFEST, layout.STACK_LOG),
        ):
            for match, _, status in self._files(image):
                self._add_image(prefix + match["key"], status)
            for match, path, status in self._files(*others):
                self._add_file(prefix + match["key"], path, status)

    def _add_image(self, name: str, status: os.stat_result) -> Item:
        item = self._item(name)
        item.size += status.st_size
        item.image_time = status.st_mtime
        item.last_use = max(item.last_use, status.st_mtime)
        item.inode = status.st_ino
        item.uid = status.st_uid
        return item

    def _add_file(self, name: str, path: str, status: os.stat_result) -> None:
        item = self._item(name)
        item.size += status.st_size
        item.files.append(path)

    def _copy_pins_and_leases_to_stacks(self) -> None:
        """Pins and leases name a key, so apply them to the key's layered entry too."""
        for item in self.items.values():
            key_item = self.items.get(key_of(item.name), item)
            if key_item is not item:
                item.pinned |= key_item.pinned
                item.leases += key_item.leases

    def _merge_bare_keys(self) -> None:
        """If a key has only a layered entry, remove the key's own mark together with that entry."""
        for item in list(self.items.values()):
            key = key_of(item.name)
            key_item = self.items.get(key, item)
            if key_item is not item and not key_item.size and not key_item.has_replaced_image:
                item.files += key_item.files
                del self.items[key]

    def _apply_pin_records(self) -> None:
        """A pin holds a build also after it was replaced, and the copy of its local base."""
        builds = {build for pin in self.pins for build in (pin.build, *pin.lies_on)}
        for item in self.replaced_images():
            item.pinned = item.build in builds
        copies = tuple(f"-{digest(build)}" for build in builds)
        for item in self.images(Kind.BASE):
            item.pinned |= item.name.endswith(copies)

    def _link_stacks(self) -> None:
        """Link each item to the images below it, which are in use for as long as the item is."""
        replaced = {(item.replaced_key, item.build): item for item in self.replaced_images()}
        for item in self.items.values():
            for below in self._stamped_below(item):
                name = below.slot or ""
                lower = replaced.get((name, below.id)) or self.items.get(name)
                if lower and (lower.image_time is not None or lower.replaced_key):
                    item.lower_images.append(lower)
                    lower.dependents.append(item)
        for item in self.items.values():
            if item.lower_images:
                _propagate_use(item, path=[item])

    def _flag_images_under_builds(self) -> None:
        """Flag the bases and layers marked since a live build began: no other record names them."""
        if not self.builds:
            return
        began = min(holder.since for holder in self.builds.values()) - _CLOCKS_MAY_DIFFER
        for item in self.images(Kind.BASE, Kind.LAYER):
            item.under_a_build = item.last_use >= max(began, self.now - DAY)

    def _stamped_below(self, item: Item) -> Sequence[LowerImage]:
        if item.replaced_key.startswith(STACK_PREFIX):
            slot = Slot(item.replaced_key, Path(item.files[0]))
        elif item.name.startswith(STACK_PREFIX) or item.kind == Kind.LAYER:
            slot = self._cache.slot(item.name)
        else:
            return []
        try:
            entry = peek(slot)
        except OSError:
            # Whoever may prune must know what an entry lies on. A reader may be shut out of some.
            if item.kind != Kind.LAYER and os.access(self._root, os.W_OK):
                raise
            return []
        return (entry and entry.stamp.below) or ()

    def _scan_bases_and_layers(self) -> None:
        names = {Kind.BASE: layout.BASE, Kind.LAYER: layout.LAYER, Kind.WHEELS: layout.WHEELS}
        for kind, name in names.items():
            for match, _, status in self._files(name):
                self._add_image(f"{kind}-{match['name']}", status)
        for base in self.images(Kind.BASE):
            with suppress(OSError):  # a reader may be shut out of it
                entry = peek(self._cache.slot(base.name))
                base.image_name = (entry and entry.stamp.image) or ""
        for match, path, status in self._files(layout.REGISTRY_LAYER):
            self._add_file(f"{Kind.BASE}-{match['name']}", path, status)

    def _scan_snapshots(self) -> None:
        for match, _, status in self._files(layout.SNAPSHOT):
            item = self._add_image(self._cache.snapshot(match["snapshot"]).name, status)
            key = item.key
            item.busy = key in self.builds
            # A job that holds a lease on the key may have been told to fall back.
            if key in self.items:
                item.leases += self.items[key].leases
        # Nothing reads such a link, and it may hold the files of a commit that has been removed.
        for _, path, status in self._files(layout.SNAPSHOT_LINK):
            self._lone_file(Kind.LEFTOVER, path, status)

    def _scan_held_links(self) -> None:
        replaced: defaultdict[Item, list[Item]] = defaultdict(list)
        for match, entry in self._entries(layout.HELD_LINK):
            owner = self._item(match["slot"])
            # A link to the current image takes no space. The listing usually shows that for free,
            # but some file systems list other inode numbers than `stat` gives.
            if entry.inode() == owner.inode:
                owner.files.append(entry.path)
                continue
            status = _file_status(entry)
            if not status:
                continue
            if status.st_ino == owner.inode:
                owner.files.append(entry.path)
            else:
                replaced[owner].append(self._replaced_image(owner, entry, status))
        self.stale_paths += self._marks_of_replaced.values()  # their images are gone
        for owner, images in replaced.items():
            _date_replaced_images(owner, images)
            for image in images:
                image.leases = self._leases_on_replaced(owner, image)

    def _replaced_image(self, owner: Item, link: os.DirEntry[str], status: os.stat_result) -> Item:
        image = self._lone_file(Kind.IMAGE, link.path, status)
        image.replaced_key = owner.name
        with suppress(OSError):  # an unreadable image must not stop a listing or a prune
            if entry := peek(Slot(owner.name, Path(link.path))):
                image.build = entry.id
        if mark := self._marks_of_replaced.pop(link.name, None):
            image.mark_time = modified(mark)
            image.files.append(mark)
        return image

    def _leases_on_replaced(self, owner: Item, image: Item) -> list[Lease]:
        """A lease names no build, so its time must tell whether its job can have this one.

        A job that asks later gets a later image. The hour is for the time between writing an image
        and publishing it. A stub, however, gives its own build to whoever has its path.
        """
        has_stub = self._cache.stub(owner.name, image.build).exists()
        until = image.last_use + (_STUB_IN_USE if has_stub else HOUR)
        return [lease for lease in owner.leases if lease.time < until]

    def _scan_marks(self) -> None:
        for _, entry in self._entries(layout.MARK):
            if "." in entry.name:
                self._marks_of_replaced[entry.name] = entry.path
                continue
            item = self._item(entry.name)
            item.mark_time = modified(entry.path)
            item.last_use = max(item.last_use, item.mark_time)
            item.files.append(entry.path)
        for match, _ in self._entries(layout.PIN):
            self._item(match["slot"]).pinned = True
        for match, entry in self._entries(layout.LEASE):
            lease = Lease(match["cluster"], match["job"], modified(entry.path), entry.path)
            self._item(match["slot"]).leases.append(lease)
        for _, entry in self._entries(layout.TRAPS):
            self._scan_traps(entry.path)

    def _scan_pins(self) -> None:
        self.pins = all_pins(self._cache)
        for pin in self.pins:
            self._item(pin.key).pinned = True

    def _scan_traps(self, directory: str) -> None:
        for match, trap in _matching(_list(directory), layout.TRAP.pattern):
            if self._is_dead(match["process"], modified(trap.path)):
                self.traps.append(trap.path)
        self.stale_paths.append(directory)

    def _scan_logs(self) -> None:
        for match, path, status in self._files(layout.FAT_LOG):
            self._add_file(match["key"], path, status)
        lone = (layout.UNPUBLISHED_LOG, layout.JOB_LOG, layout.JOB, layout.FAILURE)
        for match, path, status in self._files(*lone):
            self._lone_file(Kind.LOG, path, status).busy = match["key"] in self.builds

    def _scan_kernels(self) -> None:
        for _, directory in self._entries(layout.KERNEL_STORE):
            files = list(_matching(_list(directory.path), _KERNEL_ARCHIVE))
            for _, entry in files:
                if status := _file_status(entry):
                    self._lone_file(Kind.KERNELS, entry.path, status)
            # A queued job is going to mount its directory, so an empty one stays for a while.
            if not files and self.now - modified(directory.path) > _LONGEST_QUEUE:
                self.stale_paths.append(directory.path)

    def _scan_stubs(self) -> None:
        for match, path, status in self._files(layout.STUB):
            self._add_file(match["slot"], path, status)

    def _scan_records(self) -> None:
        for _, path, status in self._files(*layout.RECORDS.values()):
            self._lone_file(Kind.LOG, path, status)

    def _scan_unfinished_files(self) -> None:
        for match, entry in self._entries(layout.UNFINISHED_DIRECTORY):
            if self._is_dead(match["process"], modified(entry.path)):
                self.stale_paths.append(entry.path)
        for match, path, status in self._files(layout.UNFINISHED):
            item = self._lone_file(Kind.LEFTOVER, path, status)
            holder = self.builds.get(match["work"], Holder())
            claimed = holder.process == match["process"]
            item.busy = claimed or not self._is_dead(match["process"], status.st_mtime)

    def _item(self, name: str) -> Item:
        """The item of the slot `name`, which is added if it is new."""
        item = self.items.get(name)
        if not item:
            item = self.items[name] = Item(_kind_of(name), name)
        return item

    def _lone_file(self, kind: Kind, path: str, status: os.stat_result) -> Item:
        name = path.removeprefix(self._root).lstrip("/")
        item = Item(kind, name, size=status.st_size, last_use=status.st_mtime, files=[path])
        item.uid = status.st_uid
        self.items[name] = item
        return item

    def _entries(self, name: Name) -> Iterator[tuple[re.Match[str], os.DirEntry[str]]]:
        if name.area not in self._listings:
            directory = self._cache.area(name.area)
            is_link = name.area is not Area.TOP and directory.is_symlink()
            self._listings[name.area] = {} if is_link else _list(directory)
        return _matching(self._listings[name.area], name.pattern)

    def _files(self, *names: Name) -> Iterator[tuple[re.Match[str], str, os.stat_result]]:
        for name in names:
            for match, entry in self._entries(name):
                if status := _file_status(entry):
                    yield match, entry.path, status

    def _is_dead(self, process: str, last_written: float) -> bool:
        """Whether `process` has exited, or been silent for an hour: far beyond any clock skew."""
        return has_ended(process) or self.now - last_written > HOUR


def _propagate_use(item: Item, path: list[Item]) -> None:
    """Update `last_use` and `height` below `item`. `path` stops cycles from damaged stamps."""
    for lower in item.lower_images:
        is_settled = lower.height > item.height and lower.last_use >= item.last_use
        if is_settled or lower in path:
            continue
        lower.height = max(lower.height, item.height + 1)
        lower.last_use = max(lower.last_use, item.last_use)
        _propagate_use(lower, [*path, lower])


def _date_replaced_images(owner: Item, images: list[Item]) -> None:
    """A replaced image was in use until its successor was written, or until its own mark.

    If the key's current image is gone, the newest replaced image counts as used until the key's
    last use.
    """
    owner.has_replaced_image = True
    successor_time = owner.image_time or owner.mark_time
    for image in sorted(images, key=lambda image: image.last_use, reverse=True):
        written = image.last_use
        image.last_use = max(written, successor_time, image.mark_time)
        successor_time = written


def _kind_of(name: str) -> Kind:
    if "-" not in key_of(name):
        return Kind.IMAGE
    return Kind(name.partition("-")[0])


def _list(directory: Path | str) -> _Listing:
    """Its entries, other than symbolic links."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        return {entry.name: entry for entry in entries if not entry.is_symlink()}
    return {}


def _matching(
    listing: _Listing, pattern: re.Pattern[str]
) -> Iterator[tuple[re.Match[str], os.DirEntry[str]]]:
    for match in filter(None, map(pattern.fullmatch, listing)):
        yield match, listing[match.string]


def _file_status(entry: os.DirEntry[str]) -> os.stat_result | None:
    """None for what is not a regular file, or has just been removed."""
    try:
        if entry.is_file():
            return entry.stat()
    except FileNotFoundError:
        pass
    return None
