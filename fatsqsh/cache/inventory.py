"""Lists what a cache holds. It knows only the names that we write, and follows no symbolic link.

A cache may hold tens of thousands of files, so paths here are strings, which are much cheaper.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.claim import Holder
from fatsqsh.cache.entry import peek
from fatsqsh.cache.files import read_record
from fatsqsh.cache.layout import (
    SLOT_KINDS,
    STACK_PREFIX,
    Area,
    Cache,
    Kind,
    Slot,
    key_of,
    modified,
)
from fatsqsh.cache.supports import supporting_slots
from fatsqsh.support.owner import has_ended
from fatsqsh.support.units import DAY, HOUR

_CLOCKS_MAY_DIFFER = 600  # seconds, between a builder's node and the cache

_KEY = r"[0-9a-f]{16}"
_SLOT = rf"{_KEY}|(?:base|deps|source)-{_KEY}(?:-[0-9a-f]+)?"
_ENTRY = rf"(?:{STACK_PREFIX})?{_KEY}"
_CLAIM = rf"{_SLOT}|submit-{_KEY}"
_OWNER = r"(?P<process>[0-9a-f]{16}-\d+)\.[0-9a-f]+"

# The names in each directory, as layout.py makes them.
_AT_THE_TOP = rf"fat-(?P<key>{_KEY})\.(?P<suffix>sqsh|json)|directory\.{_OWNER}"
_BASE_OR_LAYER = rf"(?P<name>{_KEY}-[0-9a-f]+)\.sqsh"
_SNAPSHOT = rf"(?P<key>{_KEY})\.tar"
_TAG_OR_SUM = rf"{_KEY}\.json"
_STACK = rf"(?P<key>{_KEY})\.(?P<suffix>sqsh|json|log)"
_HELD = rf"(?P<key>{_ENTRY})\.[0-9a-f]+"
_LOCK = r"claim\.(?P<number>\d+)|flock"
_MARK = rf"({_SLOT}|{_ENTRY})(?:\.(pin|prune)|\.lease\.([\w-]+)\.(\d+))?"
_LOG = rf"(?P<key>{_KEY})\.(?P<suffix>log|failed|[0-9a-f]+(?:\.sbatch)?\.log|[\w-]+\.job)"
_UNFINISHED = rf"(?P<name>{_CLAIM}|file|clock)\.{_OWNER}"


class Lease(NamedTuple):
    cluster: str
    job: str
    time: float
    path: str


@dataclass(slots=True, eq=False)
class Item:
    """What is removed as one: an image with the files that belong to it, or a lone file."""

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
    replaced_key: str = ""  # of such an earlier image. Its `last_use` is when it was replaced.
    supports: list[Item] = field(default_factory=list)  # what a layered entry or a layer lies on
    dependents: list[Item] = field(default_factory=list)  # the entries and layers that lie on it
    height: int = 0  # of the tallest pile that lies on it
    under_a_build: bool = False  # a build in progress may have it mounted


class Inventory:
    def __init__(self, cache: Cache) -> None:
        exists = cache.exists()  # first, because it gives up on a file system that hangs
        self.now = cache.read_clock()
        self.items: dict[str, Item] = {}
        self.builds: dict[str, Holder] = {}  # the live claims, by name
        self.stale_paths: list[str] = []  # dead claims and idle directories, in order of removal
        self.traps: list[str] = []  # of prunes that were killed
        self._cache = cache
        if not exists:
            return
        self._root = str(cache.root)
        self._scan_locks()
        self._scan_images()
        self._scan_stacks()
        self._scan_bases_and_layers()
        self._scan_marks()
        self._scan_snapshots()
        self._extend_keys_to_stacks()
        self._scan_held_links()
        self._scan_logs()
        self._scan_tags_and_sums()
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
        self._link_stacks()
        self._note_what_builds_use()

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
        else:
            item.files.append(path)

    def _extend_keys_to_stacks(self) -> None:
        """Pins and leases are of a key, and so hold for its layered entry too."""
        for item in self.items.values():
            of_key = self.items.get(key_of(item.name), item)
            if of_key is not item:
                item.pinned |= of_key.pinned
                item.leases += of_key.leases

    def _merge_bare_keys(self) -> None:
        """Where a key has only a layered entry, the key's own mark goes with that."""
        for item in list(self.items.values()):
            key = key_of(item.name)
            of_key = self.items.get(key, item)
            if of_key is not item and not of_key.size and not of_key.has_replaced_image:
                item.files += of_key.files
                del self.items[key]

    def _link_stacks(self) -> None:
        """What a layered entry lies on is in use for as long as the entry is."""
        for item in self.items.values():
            for name in self._names_below(item):
                support = self.items.get(name)
                if support and support.image_time is not None:
                    item.supports.append(support)
                    support.dependents.append(item)
        for item in self.items.values():
            if item.supports:
                _weigh_on_supports(item, path=[item])

    def _note_what_builds_use(self) -> None:
        """A build marks its base and its layers, and leaves no other record of which they are."""
        if not self.builds:
            return
        began = min(holder.since for holder in self.builds.values()) - _CLOCKS_MAY_DIFFER
        for item in self.images(Kind.BASE, Kind.LAYER):
            item.under_a_build = item.last_use >= max(began, self.now - DAY)

    def _names_below(self, item: Item) -> list[str]:
        if item.replaced_key.startswith(STACK_PREFIX):
            entry = peek(Slot(item.replaced_key, Path(item.files[0])))
        elif item.name.startswith(STACK_PREFIX):
            entry = peek(self._cache.slot(item.name))
        elif item.kind == Kind.LAYER:
            entry = None
            with suppress(OSError):  # one that we cannot read must not stop a listing or a prune
                entry = peek(self._cache.slot(item.name))
        else:
            return []
        if entry is None:
            return []
        return supporting_slots(entry)

    def _scan_bases_and_layers(self) -> None:
        for kind, area in ((Kind.BASE, Area.BASES), (Kind.LAYER, Area.LAYERS)):
            for match, _, status in self._files(area, _BASE_OR_LAYER):
                item = self._item(f"{kind}-{match['name']}")
                item.image_time = item.last_use = status.st_mtime
                item.size = status.st_size

    def _scan_snapshots(self) -> None:
        for match, _, status in self._files(Area.SNAPSHOTS, _SNAPSHOT):
            key = match["key"]
            item = self._item(self._cache.snapshot(key).name)
            item.image_time = status.st_mtime
            item.last_use = max(item.last_use, status.st_mtime)
            item.size = status.st_size
            item.busy = key in self.builds
            # A job that holds a lease on the key may have been told to fall back.
            if key in self.items:
                item.leases += self.items[key].leases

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
                replaced[owner].append(self._lone_file(Kind.IMAGE, entry.path, status))
        for owner, images in replaced.items():
            _date_replaced_images(owner, images)

    def _scan_marks(self) -> None:
        for match, entry in self._entries(Area.MARKS, _MARK):
            name, suffix, cluster, job = match.groups()
            if suffix == "prune":
                self._scan_traps(entry.path)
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

    def _scan_tags_and_sums(self) -> None:
        for area in (Area.BASES, Area.SUMS):
            for _, path, status in self._files(area, _TAG_OR_SUM):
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

    def _is_dead(self, process: str, last_sign: float) -> bool:
        """An hour of silence is far more than any difference between clocks."""
        return has_ended(process) or self.now - last_sign > HOUR


def _weigh_on_supports(item: Item, path: list[Item]) -> None:
    """Pass its use down to all that lies below it. `path` ends a circle of damaged stamps."""
    for support in item.supports:
        is_settled = support.height > item.height and support.last_use >= item.last_use
        if is_settled or support in path:
            continue
        support.height = max(support.height, item.height + 1)
        support.last_use = max(support.last_use, item.last_use)
        _weigh_on_supports(support, [*path, support])


def _date_replaced_images(owner: Item, images: list[Item]) -> None:
    """Each was replaced when the next was written, which needs no record and so holds for the
    images of every release. If the key's own image is gone, the newest served until its last use.
    """
    owner.has_replaced_image = True
    successor_time = owner.image_time or owner.mark_time
    for image in sorted(images, key=lambda image: image.last_use, reverse=True):
        written = image.last_use
        image.replaced_key = owner.name
        image.last_use = max(written, successor_time)
        # A job that took its lease later got a later image. The hour is for the time between
        # writing an image and publishing it.
        image.leases = [lease for lease in owner.leases if lease.time < image.last_use + HOUR]
        successor_time = written


def _kind_of(name: str) -> Kind:
    if "-" not in key_of(name):
        return Kind.IMAGE
    if name.startswith(Kind.BASE):
        return Kind.BASE
    if name.startswith(Kind.SNAPSHOT):
        return Kind.SNAPSHOT
    return Kind.LAYER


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
