"""Lists what a cache holds. It knows only the names that fatsqsh writes, and follows no symbolic link."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fatsqsh.cache.files import read_json
from fatsqsh.cache.layout import Cache, Slot, modified
from fatsqsh.support.owner import has_ended
from fatsqsh.support.units import HOUR

_KEY = r"[0-9a-f]{16}"
_NAME = rf"{_KEY}|(?:base|deps|submit)-{_KEY}(?:-[0-9a-f]+)?"
_PROCESS = r"[0-9a-f]{16}-\d+"


class Lease(NamedTuple):
    cluster: str
    job: str
    time: float
    path: str


class Item:
    """What is removed as one: an image with the files that belong to it, or a lone file.

    `kind` is image, base, deps, log (also the small files that describe a base) or leftover.
    """

    __slots__ = (
        "busy",
        "files",
        "image_time",
        "inode",
        "kind",
        "last_use",
        "leases",
        "mark_time",
        "name",
        "pinned",
        "size",
    )

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name
        self.size = self.inode = 0
        self.last_use = self.mark_time = 0.0
        self.image_time: float | None = None  # None if it has no image, or no longer has one
        self.files: list[str] = []  # all but the image
        self.leases: list[Lease] = []
        self.pinned = self.busy = False

    def slot(self, cache: Cache) -> Slot:
        return (
            cache.image(self.name) if self.kind == "image" else cache.part(*self.name.split("-", 1))
        )


class Inventory:
    def __init__(self, cache: Cache) -> None:
        self.now = cache.now()
        self.items: dict[str, Item] = {}
        self.builds: dict[str, dict[str, Any]] = {}  # the live claims, by name
        self.stale_paths: list[
            str
        ] = []  # dead claims, idle locks and their directories, in the order of removal
        self.traps: list[str] = []  # of prunes that were killed
        self._has_held_bytes: set[str] = set()
        if not cache.exists():
            return
        self._root = str(cache.root)
        self._scan_locks()
        self._scan_images()
        self._scan_marks()
        self._scan_lone_files()
        for name, item in self.items.items():
            item.busy = item.busy or name in self.builds
            if (
                item.kind in ("image", "base", "deps")
                and item.image_time is None
                and name not in self._has_held_bytes
            ):
                item.last_use = 0  # only papers are left of it

    def images(self, *kinds: str) -> list[Item]:
        return [
            item
            for item in self.items.values()
            if item.image_time is not None and item.kind in kinds
        ]

    def _entries(
        self, directory: str, pattern: str
    ) -> Iterator[tuple[re.Match[str], os.DirEntry[str]]]:
        path, match_name = (
            f"{self._root}/{directory}".rstrip("/") or "/",
            re.compile(pattern).fullmatch,
        )
        if directory and os.path.islink(path):
            return
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
            for entry in entries:
                if (match := match_name(entry.name)) and not entry.is_symlink():
                    yield match, entry

    def _files(
        self, directory: str, pattern: str
    ) -> Iterator[tuple[re.Match[str], str, os.stat_result]]:
        for match, entry in self._entries(directory, pattern):
            try:
                if entry.is_file():
                    yield match, entry.path, entry.stat()
            except FileNotFoundError:
                pass

    def _item(self, name: str) -> Item:
        if not (item := self.items.get(name)):
            item = self.items[name] = Item(name[:4] if "-" in name else "image", name)
        return item

    def _scan_locks(self) -> None:
        for match, directory in self._entries("locks", _NAME):
            files = list(self._entries(f"locks/{match[0]}", r"claim\.(\d+)|flock"))
            claims = sorted((int(name[1]), entry.path) for name, entry in files if name[1])
            holder = read_json(claims[-1][1]) if claims else {}
            if claims and not self._is_dead(holder.get("process", ""), modified(claims[-1][1])):
                self.builds[match[0]] = holder
            else:
                self.stale_paths += [*(entry.path for _, entry in files), directory.path]

    def _scan_images(self) -> None:
        for match, path, status in self._files("", rf"fat-({_KEY})\.(sqsh|json)"):
            item = self._item(match[1])
            item.size += status.st_size
            if match[2] == "sqsh":
                item.image_time, item.last_use, item.inode = (
                    status.st_mtime,
                    status.st_mtime,
                    status.st_ino,
                )
            else:
                item.files.append(path)
        for kind in ("base", "deps"):
            for match, _, status in self._files(kind, rf"({_KEY}-[0-9a-f]+)\.sqsh"):
                item = self._item(f"{kind}-{match[1]}")
                item.image_time, item.last_use, item.size = (
                    status.st_mtime,
                    status.st_mtime,
                    status.st_size,
                )
        for match, entry in self._entries("held", rf"({_KEY})\.[0-9a-f]+"):
            item = self._item(match[1])
            item.files.append(entry.path)
            if entry.inode() != item.inode:
                with suppress(FileNotFoundError):
                    if (status := entry.stat()).st_ino != item.inode:
                        item.size += status.st_size
                        self._has_held_bytes.add(item.name)
                        item.last_use = item.last_use or status.st_mtime

    def _scan_marks(self) -> None:
        for match, entry in self._entries(
            "used", rf"({_NAME})(?:\.(pin|prune)|\.lease\.([\w-]+)\.(\d+))?"
        ):
            name, suffix, cluster, job = match.groups()
            if suffix == "prune":
                traps = self._entries(f"used/{entry.name}", rf"({_PROCESS})\.[0-9a-f]+")
                self.traps += [
                    trap.path
                    for owner, trap in traps
                    if self._is_dead(owner[1], modified(trap.path))
                ]
                self.stale_paths.append(entry.path)
            elif suffix:
                self._item(name).pinned = True
            elif job:
                self._item(name).leases.append(
                    Lease(cluster, job, modified(entry.path), entry.path)
                )
            else:
                item = self._item(name)
                item.mark_time = modified(entry.path)
                item.last_use = max(item.last_use, item.mark_time)
                item.files.append(entry.path)

    def _scan_lone_files(self) -> None:
        def lone(kind: str, path: str, status: os.stat_result) -> Item:
            name = path.removeprefix(self._root).lstrip("/")
            item = self.items[name] = Item(kind, name)
            item.files, item.size, item.last_use = [path], status.st_size, status.st_mtime
            return item

        for match, path, status in self._files(
            "logs", rf"({_KEY})\.(log|failed|[0-9a-f]+(?:\.sbatch)?\.log|[\w-]+\.job)"
        ):
            if match[2] == "log":
                item = self._item(match[1])
                item.size += status.st_size
                item.files.append(path)
            else:
                lone("log", path, status).busy = match[1] in self.builds
        for directory in ("base", "sums"):
            for _, path, status in self._files(directory, rf"{_KEY}\.json"):
                lone("log", path, status)
        for match, path, status in self._files(
            "tmp", rf"({_NAME}|file|clock)\.({_PROCESS})\.[0-9a-f]+"
        ):
            item = lone("leftover", path, status)
            claimed = self.builds.get(match[1], {}).get("process") == match[2]
            item.busy = claimed or not self._is_dead(match[2], status.st_mtime)

    def _is_dead(self, process: str, last_sign: float) -> bool:
        """An hour of silence is far more than any difference between clocks."""
        return has_ended(process) or self.now - last_sign > HOUR
