"""Access to the cache directory: time-outs, file modes for sharing, and small JSON files.

Any of the JSON files may vanish or be damaged, and then reads as empty.
"""

from __future__ import annotations

import copy
import json
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from fatsqsh.cache.layout import Area, Layout, Slot
from fatsqsh.core import tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import names_in, remove
from fatsqsh.core.records import JsonObject, R, Record, from_json, parse_json, to_json
from fatsqsh.core.request import Settings

T = TypeVar("T")
P = ParamSpec("P")

_DEFAULTS = Settings(cache_dir="")
_LARGEST_FILE = 16 << 20


class Space(NamedTuple):
    """The size and free space of a file system, in bytes. `total` is 0 if it is not reported."""

    total: int
    free: int


class Readers(IntEnum):
    """Who may read a file, as a mask for its mode. A smaller one admits fewer."""

    OWNER = 0o700
    GROUP = 0o770  # the cache directory's
    EVERYONE = 0o777


class _Root(NamedTuple):
    path: Path
    status: os.stat_result


def time_limited(
    function: Callable[Concatenate[Cache, P], T],
) -> Callable[Concatenate[Cache, P], T]:
    """Decorator: raise a Failure if the call outlasts the time-out of its `Cache` argument."""

    @wraps(function)
    def limited(cache: Cache, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return cache.with_timeout(lambda: function(cache, *arguments, **keywords))

    return limited


class Cache(Layout):
    def __init__(
        self,
        directory: str | Path,
        timeout: float = _DEFAULTS.cache_timeout,
        lock_timeout: float = _DEFAULTS.lock_timeout,
        takeover_after: float = _DEFAULTS.takeover_after,
        shared: Cache | None = None,
        uid: int | None = None,
    ) -> None:
        self.directory = Path(directory)
        self.timeout = timeout
        self.lock_timeout = lock_timeout
        self.takeover_after = takeover_after
        self.shared = shared  # set in a private cache, which reuses this one's layers and wheels
        self._uid = uid  # the caller's on the host, where a user namespace gives it another
        self._readers = Readers.EVERYONE  # of the files that are made through this object

    @classmethod
    def of(cls, settings: Settings) -> Cache:
        shared = None
        if settings.shared_cache_dir:
            shared = cls(settings.shared_cache_dir, settings.cache_timeout)
        return cls(
            settings.cache_dir,
            settings.cache_timeout,
            settings.lock_timeout,
            settings.takeover_after,
            shared,
        )

    # Layers and wheels have unique names, so a private cache can list the shared ones as its own

    def names_in(self, area: Area) -> list[str]:
        shared_names = self.shared.names_in(area) if self.shared else []
        return [*names_in(self.area(area)), *shared_names]

    def layer(self, name: str) -> Slot:
        return self._own_or_shared(super().layer(name))

    def wheels(self, name: str) -> Slot:
        return self._own_or_shared(super().wheels(name))

    def holder_of(self, name: str) -> Cache:
        """The cache in which the slot `name` lies, and so where its mark and leases belong."""
        if self.shared and not self.slot(name).path.is_relative_to(self.root):
            return self.shared
        return self

    def _own_or_shared(self, own: Slot) -> Slot:
        if self.shared and os.access(self.shared.slot(own.name).path, os.R_OK):
            return self.shared.slot(own.name)
        return own

    # The file system

    def with_timeout(self, work: Callable[[], T]) -> T:
        """Do something brief in the cache, giving up if its file system does not answer."""
        late = Failure(
            Cause.TIMEOUT,
            f"the cache directory {self.directory} did not answer in {self.timeout:g}s "
            "(see --cache-timeout)",
        )
        return tasks.within(self.timeout, late, work)

    @time_limited
    def exists(self) -> bool:
        return self.directory.is_dir()

    @time_limited
    def create(self) -> None:
        if not self.directory.is_dir():
            self.directory.mkdir(parents=True, exist_ok=True)

    @time_limited
    def now(self) -> float:
        return self.read_clock()

    def read_clock(self) -> float:
        """The time by the clock that dates the cache's files, which may differ from this node's.

        Unlike `now`, this has no time-out, because a build that keeps the disk busy may delay it.
        """
        if not self.directory.is_dir():
            return time.time()
        path = self.temporary("clock")
        try:
            with open(self.open(path), "wb") as file:
                return os.fstat(file.fileno()).st_mtime
        except OSError:
            return time.time()
        finally:
            remove(path)

    def space(self) -> Space:
        status = os.statvfs(self.directory)
        return Space(status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize)

    @property
    def root(self) -> Path:
        return self._root.path

    @property
    def mode(self) -> int:
        """Modes follow the directory's, not the caller's umask, so that a group can share it."""
        return stat.S_IMODE(self._root.status.st_mode) | 0o700

    @property
    def file_mode(self) -> int:
        return self.mode & self._readers & 0o666

    @tasks.lazy_property
    def _root(self) -> _Root:
        """The cache's root. Images are code, so a world-writable one gets a directory per user."""
        status = os.stat(self.directory)
        if not status.st_mode & stat.S_IWOTH:
            return _Root(self.directory, status)
        private = self.directory / f"user-{os.geteuid() if self._uid is None else self._uid}"
        try:
            status = os.lstat(private)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(private, 0o700)
            status = os.lstat(private)
        others_can_write = status.st_mode & 0o022
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or others_can_write:
            raise Failure(
                Cause.FILESYSTEM,
                f"{private} is not a private directory of yours; choose another --cache-dir",
            )
        return _Root(private, status)

    # Who may read a new file: nobody who could not read all that it was made from

    def restrict(self, readers: Readers) -> None:
        if self.mode & stat.S_IWGRP:  # this group has to prune, and is trusted anyway
            readers = max(readers, Readers.GROUP)
        elif readers is Readers.GROUP and not self._has_chosen_group:
            readers = Readers.OWNER
        self._readers = min(self._readers, readers)

    @property
    def _has_chosen_group(self) -> bool:
        """A plain `mkdir` gives its maker's group, which may be all of a site's users."""
        return bool(self.mode & stat.S_ISGID) or self._root.status.st_gid != os.getegid()

    def restricted(self, readers: Readers) -> Cache:
        """The same cache, for files that fewer may read."""
        cache = copy.copy(self)
        cache.restrict(readers)
        return cache

    def for_its_user_alone(self) -> Cache:
        """The same cache, for files that not even a group that can write it may read."""
        cache = copy.copy(self)
        cache._readers = Readers.OWNER
        return cache

    def made_from(self, *paths: Path | str) -> Cache:
        """The same cache, for files that are made from these."""
        return self.restricted(self.readers_of(paths))

    def readers_of(self, paths: Iterable[Path | str]) -> Readers:
        """Who can both reach and read all of these. One that is missing does not count."""
        names = set(map(str, paths))
        directories = {os.path.realpath(parent) for parent in set(map(os.path.dirname, names))}
        directories.update(*(map(str, Path(one).parents) for one in list(directories)))
        root = self.root.resolve()  # whoever reads the cache has passed the directories above it
        directories.difference_update(map(str, [root, *root.parents]))
        readers = [self._permitted(name, stat.S_IROTH) for name in names]
        readers += [self._permitted(directory, stat.S_IXOTH) for directory in directories]
        return min(readers, default=Readers.EVERYONE)

    def is_as_readable(self, files: Iterable[Path]) -> bool:
        """Whether all who may read a new file can read these too, so that it may lie on them."""
        wanted = self.file_mode & 0o044
        return all(file.stat().st_mode & wanted == wanted for file in files)

    def _permitted(self, path: str, bit_of_others: int) -> Readers:
        try:
            status = os.lstat(path)
        except OSError:
            return Readers.EVERYONE
        if status.st_mode & bit_of_others:
            return Readers.EVERYONE
        if status.st_mode & (bit_of_others << 3) and status.st_gid == self._root.status.st_gid:
            return Readers.GROUP
        return Readers.OWNER

    # Making files and directories

    def open(self, path: Path, flags: int = os.O_EXCL) -> int:
        """Create a file for writing."""
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        mode = self.file_mode
        descriptor = self.with_parent(path, lambda: os.open(path, flags, mode))
        self._share(descriptor, mode)
        return descriptor

    def mkdir(self, path: Path) -> None:
        with suppress(FileExistsError):
            self.with_parent(path, lambda: self._make_directory(path))

    def with_parent(self, path: Path, make: Callable[[], T]) -> T:
        """Call `make` to create `path`, making its parent if missing: a purge can remove it."""
        for _ in range(3):
            try:
                return make()
            except FileNotFoundError:
                if path.parent == self.root:
                    raise
                self.mkdir(path.parent)
        return make()

    def _make_directory(self, path: Path) -> None:
        mode = self.mode & 0o777
        if not mode & _umask():
            os.mkdir(path, mode)
            self._share(path, mode)
            return
        # The umask narrows the mode. If we widened it in place and crashed just before, the other
        # users would be shut out for good. So the directory gets its name once it has its mode.
        if os.path.lexists(path):
            return
        temporary = self._temporary_directory()
        os.mkdir(temporary, mode)
        try:
            self._share(temporary, mode)
            if not os.path.lexists(path):  # a rename would replace an empty directory
                os.rename(temporary, path)
        except OSError:
            if not os.path.lexists(path):
                raise
        finally:
            with suppress(OSError):
                os.rmdir(temporary)

    def _share(self, file: int | Path, mode: int) -> None:
        """Give a new file the cache's group, and the permissions that the umask took from it."""
        group = self._root.status.st_gid
        if self.mode & stat.S_IRGRP and not self.mode & stat.S_ISGID and group != os.getegid():
            with suppress(OSError):  # we may not be a member
                os.chown(file, -1, group)
        with suppress(OSError):  # the file may be another user's, or on a disk without modes
            actual = stat.S_IMODE(os.stat(file).st_mode)
            if mode & ~actual:
                os.chmod(file, actual | mode)


def _umask() -> int:
    """Read the umask from /proc: os.umask would briefly change it for all other threads."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    return 0o777


def read_json(path: Path | str) -> dict[str, Any]:
    try:
        # Without O_NONBLOCK, a named pipe in the file's place would make us wait for ever.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            return parse_json(file.read(_LARGEST_FILE))
    except OSError:
        return {}


def read_record(kind: type[R], path: Path | str) -> R:
    """Read a record whose fields all have defaults. A missing or damaged file gives those."""
    return from_json(kind, read_json(path)) or kind()


def write_record(cache: Cache, path: Path, record: Record) -> None:
    replace_file(cache, path, json_bytes(to_json(record)))


def json_bytes(document: JsonObject) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def replace_file(cache: Cache, path: Path, data: bytes = b"") -> None:
    """Replace a file atomically. Unlike a write, a rename works on another user's file too."""
    temporary = cache.temporary("file")
    try:
        with open(cache.open(temporary), "wb") as file:
            if data:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        cache.with_parent(path, lambda: os.rename(temporary, path))
    except BaseException:
        remove(temporary)
        raise
