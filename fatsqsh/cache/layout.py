"""Where things are in a cache, and how files there get their modes."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from fatsqsh.guest.errors import Cause
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.owner import this_process

T = TypeVar("T")

_umask_lock = threading.Lock()


class Slot(NamedTuple):
    """A place for an image. Its `name` also names its marks, claims and unfinished files."""

    name: str
    path: Path


class Cache:
    def __init__(self, directory: str, timeout: float = 10) -> None:
        self.directory, self.timeout = Path(directory), timeout

    def with_timeout(self, work: Callable[[], T]) -> T:
        """Do something brief in the cache, giving up if its file system does not answer."""
        message = f"the cache directory {self.directory} did not answer in {self.timeout:g}s (see --cache-timeout)"
        return tasks.within(self.timeout, Failure(Cause.TIMEOUT, message), work)

    def exists(self) -> bool:
        return self.directory.is_dir()

    def create(self) -> None:
        if not self.exists():
            self.directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _top(self) -> tuple[Path, os.stat_result]:
        """An image is code. Where anyone can write, each user therefore keeps to a private subdirectory."""
        status = os.stat(self.directory)
        if not status.st_mode & stat.S_IWOTH:
            return self.directory, status
        private = self.directory / f"user-{os.geteuid()}"
        try:
            status = os.lstat(private)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(private, 0o700)
            status = os.lstat(private)
        if (
            not stat.S_ISDIR(status.st_mode)
            or status.st_uid != os.geteuid()
            or status.st_mode & 0o022
        ):
            raise Failure(
                Cause.FILESYSTEM,
                f"{private} is not a private directory of yours; choose another --cache-dir",
            )
        return private, status

    @property
    def root(self) -> Path:
        return self._top[0]

    @property
    def mode(self) -> int:
        """Modes follow the directory's, not the caller's umask, so that a group can share the cache."""
        return stat.S_IMODE(self._top[1].st_mode) | 0o700

    def image(self, key: str) -> Slot:
        return Slot(key, self.root / f"fat-{key}.sqsh")

    def part(self, kind: str, name: str) -> Slot:
        """An imported base (`base`) or a dependency layer (`deps`)."""
        return Slot(f"{kind}-{name}", self.root / kind / f"{name}.sqsh")

    def manifest(self, key: str) -> Path:
        return self.root / f"fat-{key}.json"

    def log(self, key: str) -> Path:
        """The log of the build that made the published image."""
        return self.root / "logs" / f"{key}.log"

    def new_log(self, key: str) -> Path:
        return self.root / "logs" / f"{key}.{unique()}.log"

    def temporary(self, name: str) -> Path:
        return self.root / "tmp" / f"{name}.{this_process()}.{unique()}"

    def open(self, path: Path, flags: int = os.O_EXCL) -> int:
        """Create a file for writing. A purge may have taken its directory, at any time."""
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        descriptor = self.with_parent(
            path, lambda: _unmasked(lambda: os.open(path, flags, self.mode & 0o666))
        )
        self._share(descriptor)
        return descriptor

    def mkdir(self, path: Path) -> None:
        with suppress(FileExistsError):
            self.with_parent(path, lambda: _unmasked(lambda: os.mkdir(path, self.mode & 0o777)))
            self._share(path)

    def with_parent(self, path: Path, make: Callable[[], T]) -> T:
        for _ in range(3):
            try:
                return make()
            except FileNotFoundError:
                if path.parent == self.root:
                    raise
                self.mkdir(path.parent)
        return make()

    def _share(self, file: int | Path) -> None:
        """Do what the setgid bit would, on a group's directory that lacks it."""
        if (
            self.mode & stat.S_IRGRP
            and not self.mode & stat.S_ISGID
            and self._top[1].st_gid != os.getegid()
        ):
            with suppress(OSError):
                os.chown(file, -1, self._top[1].st_gid)

    def now(self) -> float:
        """The time by the clock that dates the cache's files, which need not agree with this node's."""
        if not self.exists():
            return time.time()
        path = self.temporary("clock")
        try:
            with open(self.open(path), "wb") as file:
                return os.fstat(file.fileno()).st_mtime
        except OSError:
            return time.time()
        finally:
            remove(path)


def unique() -> str:
    return os.urandom(6).hex()


def names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def modified(path: Path | str) -> float:
    """0 for a file that is not there."""
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0


def remove(path: Path) -> None:
    with suppress(OSError):
        os.unlink(path)


def _unmasked(create: Callable[[], T]) -> T:
    """A chmod afterwards would leave a moment, or after a crash a file, that other users cannot get past."""
    with _umask_lock:
        before = os.umask(0)
        try:
            return create()
        finally:
            os.umask(before)
