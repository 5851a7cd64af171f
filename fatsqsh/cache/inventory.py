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

from fatsqsh.cache.claim import Holder
from fatsqsh.cache.directory import Cache, read_record
from fatsqsh.cache.entry import peek
from fatsqsh.cache.layout import RECORD_AREAS, SLOT_KINDS, STACK_PREFIX, Area, Kind, Slot, key_of
from fatsqsh.cache.pins import Pin, all_pins
from fatsqsh.core.files import has_ended, modified
from fatsqsh.core.manifest import LowerImage
from fatsqsh.core.request import digest
from fatsqsh.core.units import DAY, HOUR

_CLOCKS_MAY_DIFFER = 600  # seconds, between a builder's node and the cache

_KEY = r"[0-9a-f]{16}"
_SLOT = rf"{_KEY}|(?:base|deps|source|wheels)-{_KEY}(?:-[0-9a-f]+)?"
_ENTRY = rf"(?:{STACK_PREFIX})?{_KEY}"
_CLAIM = rf"{_SLOT}|submit-{_KEY}"
_OWNER = r"(?P<process>[0-9a-f]{16}-\d+)\.[0-9a-f]+"

# The names in each directory, as layout.py makes them.
_AT_THE_TOP = rf"fat-(?P<key>{_KEY})\.(?P<suffix>sqsh|json)|directory\.{_OWNER}"
_BASE_OR_LAYER = rf"(?P<name>{_KEY}-[0-9a-f]+)\.sqsh"
_REGISTRY_LAYER = rf"(?P<name>{_KEY}-[0-9a-f]+)\.[a-z]+-[0-9a-f]{{64}}"
_SNAPSHOT = rf"(?P<name>(?P<key>{_KEY})(?:-[0-9a-f]+)?)\.tar"
_RECORD = rf"{_KEY}\.json"
_STACK = rf"(?P<key>{_KEY})\.(?P<suffix>sqsh|json|log)"
_HELD = rf"(?P<key>{_ENTRY})\.[0-9a-f]+"
_LOCK = r"claim\.(?P<number>\d+)|flock"
_MARK = rf"({_SLOT}|{_ENTRY}(?:\.[0-9a-f]+)?)(?:\.(pin|prune)|\.lease\.([\w-]+)\.(\d+))?"
_KERNEL_STORE = rf"(\d+|group)-{_KEY}"
_LONGEST_QUEUE = 30 * DAY
_STUB_IN_USE = 7 * DAY  # for so long after a rebuild, a new job may still be given the old stub
_STUB = rf"(?P<name>{_SLOT}|{_ENTRY})\.[0-9a-f-]+\.sqsh"
_LOG = rf"(?P<key>{_KEY})\.(?P<suffix>log|failed|[0-9a-f]+(?:\.sbatch)?\.log|[\w-]+\.job)"
_UNFINISHED = rf"(?P<name>{_CLAIM}|file|clock)\.{_OWNER}"

_KEY_IN_NAME = re.compile(rf"(?:{Kind.SNAPSHOT}-|{Area.LOGS}/)?(?P<key>{_KEY})(?:[.-].*)?")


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
        if not exists:
            return
        self._root = str(cache.root)
        self._scan_locks()
        self._scan_images()
        self._scan_stacks()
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
        for _, directory in self._entries(Area.LOCKS, _CLAIM):
            files = []
            claims = {}
            for match, entry in _scan(directory.path, _LOCK):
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

    def _scan_images(self) -> None:
        for match, entry in _scan(self._root, _AT_THE_TOP):
            key, suffix, process = match.groups()
            if process:  # a directory that has not got its final name
                if self._is_dead(process, modified(entry.path)):
                    self.stale_paths.append(entry.path)
                continue
            if status := _file_status(entry):
                self._add_to_entry(key, suffix, entry.path, status)

    def _scan_stacks(self) -> None:
        for match, path, status in self._files(Area.STACKS, _STACK):
            self._add_to_entry(STACK_PREFIX + match["key"], match["suffix"], path, status)

    def _add_to_entry(self, name: str, suffix: str, path: str, status: os.stat_result) -> None:
        item = self._item(name)
        item.size += status.st_size
        if suffix == "sqsh":
            item.image_time = item.last_use = status.st_mtime
            item.inode = status.st_ino
            item.uid = status.st_uid
        else:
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
        areas = {Kind.BASE: Area.BASES, Kind.LAYER: Area.LAYERS, Kind.WHEELS: Area.WHEELS}
        for kind, area in areas.items():
            for match, _, status in self._files(area, _BASE_OR_LAYER):
                item = self._item(f"{kind}-{match['name']}")
                item.image_time = item.last_use = status.st_mtime
                item.size = status.st_size
                item.uid = status.st_uid
        for match, path, status in self._files(Area.BASES, _REGISTRY_LAYER):
            item = self._item(f"{Kind.BASE}-{match['name']}")
            item.size += status.st_size
            item.files.append(path)

    def _scan_snapshots(self) -> None:
        for match, _, status in self._files(Area.SNAPSHOTS, _SNAPSHOT):
            key = match["key"]
            item = self._item(self._cache.snapshot(match["name"]).name)
            item.image_time = status.st_mtime
            item.last_use = max(item.last_use, status.st_mtime)
            item.size = status.st_size
            item.uid = status.st_uid
            item.busy = key in self.builds
            # A job that holds a lease on the key may have been told to fall back.
            if key in self.items:
                item.leases += self.items[key].leases
        # Format 2 stored some snapshots as differences, with a link to a whole one. Nothing reads
        # that link, and it may hold the files of a commit that has been removed.
        for _, path, status in self._files(Area.SNAPSHOTS, _SNAPSHOT.replace("tar", "whole")):
            self._lone_file(Kind.LEFTOVER, path, status)

    def _scan_held_links(self) -> None:
        replaced: defaultdict[Item, list[Item]] = defaultdict(list)
        for match, entry in self._entries(Area.HELD, _HELD):
            owner = self._item(match["key"])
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
        for match, entry in self._entries(Area.MARKS, _MARK):
            name, suffix, cluster, job = match.groups()
            if suffix == "prune":
                self._scan_traps(entry.path)
                continue
            if "." in name:
                self._marks_of_replaced[name] = entry.path
                continue
            item = self._item(name)
            if suffix == "pin":
                item.pinned = True
            elif job:
                item.leases.append(Lease(cluster, job, modified(entry.path), entry.path))
            else:
                item.mark_time = modified(entry.path)
                item.last_use = max(item.last_use, item.mark_time)
                item.files.append(entry.path)

    def _scan_pins(self) -> None:
        self.pins = all_pins(self._cache)
        for pin in self.pins:
            self._item(pin.key).pinned = True

    def _scan_traps(self, directory: str) -> None:
        for match, trap in _scan(directory, _OWNER):
            if self._is_dead(match["process"], modified(trap.path)):
                self.traps.append(trap.path)
        self.stale_paths.append(directory)

    def _scan_logs(self) -> None:
        for match, path, status in self._files(Area.LOGS, _LOG):
            if match["suffix"] == "log":  # of the build that made the published image
                item = self._item(match["key"])
                item.size += status.st_size
                item.files.append(path)
            else:
                item = self._lone_file(Kind.LOG, path, status)
                item.busy = match["key"] in self.builds

    def _scan_kernels(self) -> None:
        for _, directory in self._entries(Area.KERNELS, _KERNEL_STORE):
            files = list(_scan(directory.path, r".*\.(zip|part)"))
            for _, entry in files:
                if status := _file_status(entry):
                    self._lone_file(Kind.KERNELS, entry.path, status)
            # A queued job is going to mount its directory, so an empty one stays for a while.
            if not files and self.now - modified(directory.path) > _LONGEST_QUEUE:
                self.stale_paths.append(directory.path)

    def _scan_stubs(self) -> None:
        for match, path, status in self._files(Area.STUBS, _STUB):
            item = self._item(match["name"])
            item.size += status.st_size
            item.files.append(path)

    def _scan_records(self) -> None:
        for area in RECORD_AREAS:
            for _, path, status in self._files(area, _RECORD):
                self._lone_file(Kind.LOG, path, status)

    def _scan_unfinished_files(self) -> None:
        for match, path, status in self._files(Area.UNFINISHED, _UNFINISHED):
            item = self._lone_file(Kind.LEFTOVER, path, status)
            holder = self.builds.get(match["name"], Holder())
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

    def _entries(
        self, area: Area, pattern: str
    ) -> Iterator[tuple[re.Match[str], os.DirEntry[str]]]:
        directory = self._cache.area(area)
        if directory.is_symlink():
            return iter(())
        return _scan(directory, pattern)

    def _files(
        self, area: Area, pattern: str
    ) -> Iterator[tuple[re.Match[str], str, os.stat_result]]:
        for match, entry in self._entries(area, pattern):
            status = _file_status(entry)
            if status:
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


def _scan(directory: Path | str, pattern: str) -> Iterator[tuple[re.Match[str], os.DirEntry[str]]]:
    """The entries whose names match, other than symbolic links."""
    match_name = re.compile(pattern).fullmatch
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        for entry in entries:
            match = match_name(entry.name)
            if match and not entry.is_symlink():
                yield match, entry


def _file_status(entry: os.DirEntry[str]) -> os.stat_result | None:
    """None for what is not a regular file, or has just been removed."""
    try:
        if entry.is_file():
            return entry.stat()
    except FileNotFoundError:
        pass
    return None
