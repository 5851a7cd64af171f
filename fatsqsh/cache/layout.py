"""Where each file of a cache lies, and what it is called."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.files import this_process, unique

STACK_PREFIX = "stack-"  # followed by a key, names that key's layered entry


class Area(StrEnum):
    """The subdirectories. Images and their manifests lie at the top."""

    BASES = "base"  # imported bases, their downloads, and the digests that their tags last had
    LAYERS = "deps"
    HELD = "held"  # a second link to each image, which outlives its replacement
    LOCKS = "locks"
    LOGS = "logs"  # also remembered failures and builder jobs
    SNAPSHOTS = "sources"  # of checkouts
    STACKS = "stacks"  # layered entries
    EVENTS = "stats"
    SUMS = "sums"  # the checksums of users' own bases
    UNFINISHED = "tmp"
    WHEELS = "wheels"  # compiled from source packages
    STUBS = "stubs"
    KERNELS = "kernels"
    READS = "reads"  # what the installs of live checkouts have read
    FILE_LISTS = "files"  # of whole commits, and which of their files later commits have changed
    READ_AHEAD = "read-ahead"  # the blocks of each image that jobs have read
    CHANGES = "changes"  # the tarballs and URLs that were seen to differ from a build's
    STEP_ANSWERS = "steps"  # the answers that the nodes of a job step share
    PINS = "pins"  # which build each pin holds
    MANIFESTS = "manifests"  # of builds that were removed, replaced or pinned
    MARKS = "used"  # also pins, leases and traps


# These hold small JSON records, each named by a digest. Prune goes by a record's own time.
RECORD_AREAS = (
    Area.BASES,
    Area.SUMS,
    Area.READS,
    Area.FILE_LISTS,
    Area.READ_AHEAD,
    Area.CHANGES,
    Area.STEP_ANSWERS,
)


class Kind(StrEnum):
    """The kinds of item in the cache."""

    IMAGE = "image"
    BASE = "base"
    LAYER = "deps"
    SNAPSHOT = "source"
    WHEELS = "wheels"
    KERNELS = "kernels"
    LOG = "log"  # also the other small files that belong to no image
    LEFTOVER = "leftover"  # an unfinished file

    @property
    def noun(self) -> str:
        """What every table and message calls it. The values are for file names and JSON."""
        return {
            "deps": "layer",
            "source": "snapshot",
            "wheels": "wheel cache",
            "kernels": "kernel cache",
        }.get(self, self.value)


SQUASHFS_KINDS = frozenset({Kind.IMAGE, Kind.BASE, Kind.LAYER, Kind.WHEELS})
SLOT_KINDS = SQUASHFS_KINDS | {Kind.SNAPSHOT}  # these are handed to callers, and so have marks


class Slot(NamedTuple):
    """A place for an image. Its `name` also names its marks, claims and unfinished files."""

    name: str
    path: Path

    @property
    def is_layered(self) -> bool:
        return self.name.startswith(STACK_PREFIX)


class Layout(ABC):
    """The path of each file in a cache."""

    @property
    @abstractmethod
    def root(self) -> Path: ...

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

    def new_layer(self, key: str, step_identity: str) -> Slot:
        """The name includes `step_identity`, so that a prefix of it finds layers of any key."""
        return self.layer(f"{key}-{step_identity}{unique()}")

    def wheels(self, name: str) -> Slot:
        return Slot(f"{Kind.WHEELS}-{name}", self.area(Area.WHEELS) / f"{name}.sqsh")

    def snapshot(self, name: str) -> Slot:
        """`name` is a key, or begins with one."""
        return Slot(f"{Kind.SNAPSHOT}-{name}", self.area(Area.SNAPSHOTS) / f"{name}.tar")

    def slot(self, name: str) -> Slot:
        """The slot of any kind that has this name."""
        kind, _, rest = name.partition("-")
        if kind == Kind.BASE:
            return self.base(rest)
        if kind == Kind.LAYER:
            return self.layer(rest)
        if kind == Kind.WHEELS:
            return self.wheels(rest)
        if kind == Kind.SNAPSHOT:
            return self.snapshot(rest)
        if name.startswith(STACK_PREFIX):
            return self.stack(rest)
        return self.image(name)

    def slot_at(self, file: str | Path) -> Slot | None:
        """The slot of `file` if it is an imported base or a fat image of this cache."""
        path = Path(os.path.realpath(file))
        for slot in (self.base(path.stem), self.image(path.stem.removeprefix("fat-"))):
            if Path(os.path.realpath(slot.path)) == path:
                return slot
        return None

    def manifest(self, name: str) -> Path:
        """The manifest of a fat image or a layered entry."""
        return self.slot(name).path.with_suffix(".json")

    def new_held_link(self, name: str) -> Path:
        return self.area(Area.HELD) / f"{name}.{unique()}"

    def registry_layer(self, base: Slot, runtime: str, sha256: str) -> Path:
        """A download of the import `base`, in the form in which `runtime` keeps it."""
        return base.path.with_suffix(f".{runtime}-{sha256}")

    def record(self, area: Area, name: str) -> Path:
        return self.area(area) / f"{name}.json"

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
        """`name` is read from the shared cache, so only its last component is trusted."""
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

    def stub(self, name: str, build: str) -> Path:
        return self.area(Area.STUBS) / f"{name}.{build}.sqsh"

    def pin_record(self, name: str) -> Path:
        return self.area(Area.PINS) / f"{name}.json"

    def kept_manifest(self, key: str, build: str) -> Path:
        return self.area(Area.MANIFESTS) / f"{key}.{build}.json"

    def lease(self, name: str, cluster: str, job: str) -> Path:
        return self.area(Area.MARKS) / f"{name}.lease.{cluster_label(cluster)}.{job}"

    def traps(self, name: str) -> Path:
        return self.area(Area.MARKS) / f"{name}.prune"

    def new_trap(self, name: str) -> Path:
        return self.traps(name) / f"{this_process()}.{unique()}"

    def temporary(self, name: str) -> Path:
        return self.area(Area.UNFINISHED) / f"{name}.{this_process()}.{unique()}"

    def _temporary_directory(self) -> Path:
        """In the cache's root, because the directory being made may be tmp/ itself."""
        return self.root / f"directory.{this_process()}.{unique()}"


def key_of(name: str) -> str:
    """The key in the name of a fat image's slot, or a layered entry's."""
    return name.removeprefix(STACK_PREFIX)


def cluster_label(cluster: str) -> str:
    """A cluster's name as it appears in the names of files."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", cluster)[:100] or "unknown"
