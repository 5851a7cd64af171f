"""A cache: where its files are, how they get their modes, and how long it is waited for."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from functools import cached_property, wraps
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Settings
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.owner import this_process

T = TypeVar("T")
P = ParamSpec("P")

STACK_PREFIX = "stack-"  # before a key, it names that key's layered entry

_DEFAULTS = Settings(cache_dir="")


class Area(StrEnum):
    """The subdirectories. Images and their manifests lie at the top."""

    BASES = "base"  # imported bases, and the digests that their tags last had
    LAYERS = "deps"
    HELD = "held"  # a second link to each image, which outlives its replacement
    LOCKS = "locks"
    LOGS = "logs"  # also remembered failures and builder jobs
    SNAPSHOTS = "sources"  # of checkouts. Releases that have none do not look here
    STACKS = "stacks"  # layered entries, where releases that know only format 1 do not look
    EVENTS = "stats"
    SUMS = "sums"  # the checksums of users' own bases
    UNFINISHED = "tmp"
    MARKS = "used"  # also pins, leases and traps


class Kind(StrEnum):
    """What a thing in the cache is."""

    IMAGE = "image"
    BASE = "base"
    LAYER = "deps"
    SNAPSHOT = "source"
    LOG = "log"  # also the other small files that belong to no image
    LEFTOVER = "leftover"  # an unfinished file


SQUASHFS_KINDS = frozenset({Kind.IMAGE, Kind.BASE, Kind.LAYER})
SLOT_KINDS = SQUASHFS_KINDS | {Kind.SNAPSHOT}  # these are handed to callers, and so have marks


class Slot(NamedTuple):
    """A place for an image. Its `name` also names its marks, claims and unfinished files."""

    name: str
    path: Path

    @property
    def is_layered(self) -> bool:
        return self.name.startswith(STACK_PREFIX)


class Space(NamedTuple):
    """The bytes of a file system. `total` is 0 where it does not tell."""

    total: int
    free: int


class _Root(NamedTuple):
    path: Path
    status: os.stat_result


def time_limited(
    function: Callable[Concatenate[Cache, P], T],
) -> Callable[Concatenate[Cache, P], T]:
    """Makes a function of a cache raise a Failure if the file system does not answer in time."""

    @wraps(function)
    def limited(cache: Cache, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return cache.with_timeout(lambda: function(cache, *arguments, **keywords))

    return limited


class Cache:
    def __init__(
        self,
        directory: str | Path,
        timeout: float = _DEFAULTS.cache_timeout,
        lock_timeout: float = _DEFAULTS.lock_timeout,
        takeover_after: float = _DEFAULTS.takeover_after,
    ) -> None:
        self.directory = Path(directory)
        self.timeout = timeout
        self.lock_timeout = lock_timeout
        self.takeover_after = takeover_after

    @classmethod
    def of(cls, settings: Settings) -> Cache:
        return cls(
            settings.cache_dir,
            settings.cache_timeout,
            settings.lock_timeout,
            settings.takeover_after,
        )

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

        Unlike `now` it waits as long as it takes, as befits a build that keeps the disk busy.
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
        status = os.statvfs(self.root)
        return Space(status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize)

    @property
    def root(self) -> Path:
        return self._root.path

    @property
    def mode(self) -> int:
        """Modes follow the directory's, not the caller's umask, so that a group can share it."""
        return stat.S_IMODE(self._root.status.st_mode) | 0o700

    @cached_property
    def _root(self) -> _Root:
        """An image is code. So where anyone can write, each user keeps to a private directory."""
        status = os.stat(self.directory)
        if not status.st_mode & stat.S_IWOTH:
            return _Root(self.directory, status)
        private = self.directory / f"user-{os.geteuid()}"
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

    # Paths

    def area(self, area: Area) -> Path:
        return self.root / area

    def image(self, key: str) -> Slot:
        return Slot(key, self.root / f"fat-{key}.sqsh")

    def stack(self, key: str) -> Slot:
        """A layered entry: the commit's own layer, whose stamp names what it lies on."""
        return Slot(STACK_PREFIX + key, self.area(Area.STACKS) / f"{key}.sqsh")

    def base(self, name: str) -> Slot:
        return Slot(f"{Kind.BASE}-{name}", self.area(Area.BASES) / f"{name}.sqsh")

    def layer(self, name: str) -> Slot:
        return Slot(f"{Kind.LAYER}-{name}", self.area(Area.LAYERS) / f"{name}.sqsh")

    def new_layer(self, key: str, family: str) -> Slot:
        """Layers are found without their keys by `family`, or by any beginning of it."""
        return self.layer(f"{key}-{family}{unique()}")

    def snapshot(self, key: str) -> Slot:
        return Slot(f"{Kind.SNAPSHOT}-{key}", self.area(Area.SNAPSHOTS) / f"{key}.tar")

    def slot(self, name: str) -> Slot:
        """The slot of any kind that has this name."""
        kind, _, rest = name.partition("-")
        if kind == Kind.BASE:
            return self.base(rest)
        if kind == Kind.LAYER:
            return self.layer(rest)
        if kind == Kind.SNAPSHOT:
            return self.snapshot(rest)
        if name.startswith(STACK_PREFIX):
            return self.stack(rest)
        return self.image(name)

    def slot_at(self, file: str | Path) -> Slot | None:
        """The slot of a base that lies in this cache: it is an import, or a fat image."""
        path = Path(os.path.realpath(file))
        for slot in (self.base(path.stem), self.image(path.stem.removeprefix("fat-"))):
            if Path(os.path.realpath(slot.path)) == path:
                return slot
        return None

    def manifest(self, name: str) -> Path:
        """Of a fat image or a layered entry."""
        return self.slot(name).path.with_suffix(".json")

    def new_held_link(self, name: str) -> Path:
        return self.area(Area.HELD) / f"{name}.{unique()}"

    def tag(self, name: str) -> Path:
        return self.area(Area.BASES) / f"{name}.json"

    def checksum(self, name: str) -> Path:
        return self.area(Area.SUMS) / f"{name}.json"

    def log(self, name: str) -> Path:
        """The log of the build that made the published fat image or layered entry."""
        if name.startswith(STACK_PREFIX):
            return self.slot(name).path.with_suffix(".log")
        return self.area(Area.LOGS) / f"{name}.log"

    def new_log(self, key: str) -> Path:
        return self.area(Area.LOGS) / f"{key}.{unique()}.log"

    def new_job_log(self, key: str) -> Path:
        return self.area(Area.LOGS) / f"{key}.{unique()}.sbatch.log"

    def job_log(self, name: str) -> Path:
        """`name` comes from a file in the cache, so it is not allowed to lead elsewhere."""
        return self.area(Area.LOGS) / os.path.basename(name)

    def job(self, key: str, cluster: str) -> Path:
        return self.area(Area.LOGS) / f"{key}.{cluster_label(cluster)}.job"

    def failure(self, key: str) -> Path:
        return self.area(Area.LOGS) / f"{key}.failed"

    def events(self, day: str) -> Path:
        """This user's events on this node."""
        host = re.sub(r"[^\w.-]", "_", os.uname().nodename)
        return self.area(Area.EVENTS) / f"{day}.{host}.{os.geteuid()}.jsonl"

    def claims(self, name: str) -> Path:
        return self.area(Area.LOCKS) / name

    def claim(self, name: str, number: int) -> Path:
        return self.claims(name) / f"claim.{number}"

    def flock(self, name: str) -> Path:
        return self.claims(name) / "flock"

    def mark(self, name: str) -> Path:
        return self.area(Area.MARKS) / name

    def pin(self, name: str) -> Path:
        return self.area(Area.MARKS) / f"{name}.pin"

    def lease(self, name: str, cluster: str, job: str) -> Path:
        return self.area(Area.MARKS) / f"{name}.lease.{cluster_label(cluster)}.{job}"

    def traps(self, name: str) -> Path:
        return self.area(Area.MARKS) / f"{name}.prune"

    def new_trap(self, name: str) -> Path:
        return self.traps(name) / f"{this_process()}.{unique()}"

    def temporary(self, name: str) -> Path:
        return self.area(Area.UNFINISHED) / f"{name}.{this_process()}.{unique()}"

    def _temporary_directory(self) -> Path:
        """At the top, because the directory to be made may be that of the unfinished files."""
        return self.root / f"directory.{this_process()}.{unique()}"

    # Making files and directories

    def open(self, path: Path, flags: int = os.O_EXCL) -> int:
        """Create a file for writing."""
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        mode = self.mode & 0o666
        descriptor = self.with_parent(path, lambda: os.open(path, flags, mode))
        self._share(descriptor, mode)
        return descriptor

    def mkdir(self, path: Path) -> None:
        with suppress(FileExistsError):
            self.with_parent(path, lambda: self._make_directory(path))

    def with_parent(self, path: Path, make: Callable[[], T]) -> T:
        """Call `make`, which creates `path`. A purge may take its directory, at any time."""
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


def key_of(name: str) -> str:
    """The key in the name of a fat image's slot, or a layered entry's."""
    return name.removeprefix(STACK_PREFIX)


def cluster_label(cluster: str) -> str:
    """A cluster's name as it appears in the names of files."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", cluster)[:100] or "unknown"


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


def remove(path: Path | str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _umask() -> int:
    """The system call can read the umask only by changing it, under the caller's other threads."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    return 0o777
