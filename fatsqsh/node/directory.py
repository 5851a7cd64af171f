"""A user's part of the node cache: who may fill an item, and what is evicted to make room."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import (
    drop_inherited_access,
    file_system,
    is_local,
    modified,
    remove,
    uid_on_host,
    unique,
)
from fatsqsh.core.request import Settings
from fatsqsh.core.units import DiskShare, show_size
from fatsqsh.node.items import Item, items_in

_KEPT_FREE = 0.1  # of the disk, for the jobs' own files
# Eviction frees this much of the budget besides, so that a commit's layer fits without more.
_HEADROOM = 0.05
_SECONDS_FOR_LOCK = 2


class Busy(Exception):
    """Another process is filling the item, or is choosing what to evict."""


class NoRoom(Failure):
    def __init__(self, problem: str) -> None:
        super().__init__(Cause.SPACE, problem)


def objection_to(top: str) -> str:
    """Why the directory `top` cannot be a node cache, or "" if it can."""
    kind, options = file_system(top)
    if not is_local(top):  # one node would not see another's locks, and could evict its trees
        return f"is on {kind}, which nodes share"
    if kind == "overlay":
        return "is on an overlay, which cannot hold whiteouts"
    if "noexec" in options:
        return "is mounted noexec"
    # Its owner could swap our part for one of their own. In a user namespace root has no id.
    unmapped = int(Path("/proc/sys/kernel/overflowuid").read_text())
    status = os.stat(top)
    if status.st_uid not in (0, os.geteuid(), unmapped):
        return "belongs to another user"
    if status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX:
        return "can be written by anyone, and lacks the sticky bit"
    return ""


def _make_directory(path: Path) -> None:
    try:
        path.mkdir(0o755, parents=True, exist_ok=True)
    except FileExistsError:
        raise Failure(Cause.FILESYSTEM, f"{path} is not a directory") from None
    except OSError as error:
        raise Failure(Cause.FILESYSTEM, f"cannot make {path}: {error.strerror}") from None


class NodeCache:
    """Others may list a user's part, to count its size. Only its user can enter an item."""

    def __init__(self, top: str, size: DiskShare) -> None:
        """Raises a Failure or an OSError if the directory cannot be used."""
        _make_directory(Path(top))
        if objection := objection_to(top):
            raise Failure(Cause.FILESYSTEM, f"{top} {objection}")
        self.top = Path(os.path.realpath(top))
        self.part = self.top / f"user-{uid_on_host()}"
        self.budget = size.of(shutil.disk_usage(top).total)
        _make_directory(self.part)
        status = self.part.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise Failure(Cause.FILESYSTEM, f"{self.part} belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o755:
            self.part.chmod(0o755)

    @classmethod
    def of(cls, settings: Settings) -> NodeCache:
        assert settings.node_cache
        return cls(settings.node_cache, settings.node_cache_size)

    def items(self, name: str) -> list[Item]:
        return [item for item in items_in(self.part) if item.name == name]

    def size(self) -> int:
        """Of all users' items."""
        total = 0
        for part in self.top.glob("user-*"):
            with suppress(PermissionError):
                total += sum(item.size for item in items_in(part))
        return total

    @contextmanager
    def filling(self, name: str, size: int) -> Iterator[Item]:
        """An unsealed item that no other process can lock. Raises Busy or NoRoom.

        It is the one that a killed process left, if there is one, with whatever that had written.
        """
        with ExitStack() as locks:
            with self._choosing(_SECONDS_FOR_LOCK):
                item = self._abandoned(name, locks) or self._new_item(name, locks)
            try:
                item = self.resized(item, size, is_written=False)
            except NoRoom:
                item.remove()
                raise
            yield item

    def resized(self, item: Item, size: int, is_written: bool) -> Item:
        """The item under the name for its new size, with room made for it. Raises NoRoom.

        The caller holds its exclusive lock. `is_written` says that the disk has it all already.
        """
        with ExitStack() as evicting:
            with self._choosing():
                victims = self._victims(item, size, 0 if is_written else size, evicting)
                path = item.path.rename(self.part / f"{item.name}.{size}{item.path.suffix}")
            for victim in victims:
                victim.remove()
        return item._replace(path=path, size=size)

    def has_room_for(self, size: int) -> bool:
        """Without evicting anything, which may take long."""
        return self.size() + size <= self.budget and self._lacking_on_disk(size) <= 0

    def require_free(self, size: int, files: int) -> None:
        """Raises NoRoom if so many more bytes and files would leave jobs too little of the disk."""
        if self._lacking_on_disk(size) > 0:
            raise self._disk_is_full(size)
        disk = os.statvfs(self.part)
        if disk.f_files and disk.f_favail - files < disk.f_files * _KEPT_FREE:
            raise NoRoom(f"it has {files} files, and {_KEPT_FREE:.0%} of the inodes must stay free")

    def lock(self, name: str, seconds: float = -1) -> AbstractContextManager[object]:
        from filelock import FileLock  # a warm start takes no such lock

        return FileLock(self.part / f"{name}.lock", timeout=seconds, mode=0o600).acquire()

    @contextmanager
    def _choosing(self, seconds: float = -1) -> Iterator[None]:
        """Only one of a user's processes at a time adds an item, or picks some for eviction."""
        try:
            lock = self.lock("choosing", seconds)
        except TimeoutError:
            raise Busy from None
        with lock:
            yield

    def _abandoned(self, name: str, locks: ExitStack) -> Item | None:
        for item in self.items(name):
            if item.is_sealed:
                continue
            if try_lock(item, locks, is_exclusive=True):
                return item
            # A job may still run on a tree that has since been found damaged. That lock is shared.
            with ExitStack() as probe:
                if not try_lock(item, probe, is_exclusive=False):
                    raise Busy
        if any(item.is_sealed for item in self.items(name)):
            raise Busy  # it was sealed just now, so the caller must look again
        return None

    def _new_item(self, name: str, locks: ExitStack) -> Item:
        item = Item(self.part / f"{name}.0.{unique()}", name, 0)
        item.path.mkdir(0o700)
        if not try_lock(item, locks, is_exclusive=True):
            raise Busy
        drop_inherited_access(item.path)
        return item

    def _victims(self, item: Item, size: int, to_write: int, locks: ExitStack) -> list[Item]:
        """The items to evict, locked. Nothing is evicted unless that makes enough room."""
        over_budget = self.size() - item.size + size - self.budget
        lacking = max(over_budget, self._lacking_on_disk(to_write))
        if lacking <= 0:
            return []
        victims: list[Item] = []
        freed = 0
        for other in sorted(items_in(self.part), key=_order_of_eviction):
            if freed >= lacking + self.budget * _HEADROOM:
                break
            if try_lock(other, locks, is_exclusive=True):
                victims.append(other)
                freed += other.size
        if freed >= lacking:
            return victims
        if over_budget < lacking:
            raise self._disk_is_full(size)
        left = show_size(max(0, size - over_budget + freed))
        raise NoRoom(f"it needs {show_size(size)}, and node-cache-size leaves {left}")

    def _lacking_on_disk(self, size: int) -> int:
        disk = shutil.disk_usage(self.part)
        return size + int(disk.total * _KEPT_FREE) - disk.free

    def _disk_is_full(self, size: int) -> NoRoom:
        return NoRoom(
            f"it needs {show_size(size)}, and {_KEPT_FREE:.0%} of the disk must stay free"
        )


def _order_of_eviction(item: Item) -> tuple[bool, float]:
    """What a killed process left goes first, and then what has been unused for longest."""
    return item.is_sealed, modified(item.path)


def try_lock(item: Item, locks: ExitStack, is_exclusive: bool) -> bool:
    """Lock the item until `locks` closes, if no other lock is in the way."""
    descriptor = item.lock(is_exclusive)
    if descriptor is not None:
        locks.callback(os.close, descriptor)
    return descriptor is not None


def expire_part(part: Path, seconds: float, dry_run: bool = False) -> int:
    """Remove the items that have not been used for so long, and return how many bytes they had."""
    oldest = time.time() - seconds
    freed = 0
    for item in items_in(part):
        with ExitStack() as locks:
            if modified(item.path) < oldest and try_lock(item, locks, is_exclusive=True):
                freed += item.size
                if not dry_run:
                    item.remove()
    for note in part.glob("*.failed"):
        if modified(note) < oldest and not dry_run:
            remove(note)
    return freed
