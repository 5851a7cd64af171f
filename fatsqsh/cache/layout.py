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
    """The directories of a cache."""

    TOP = ""  # fat images and their manifests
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
    WHEELS = "wheels"  # build caches: wheels compiled from source, and a Dockerfile's cache mounts
    STUBS = "stubs"
    KERNELS = "kernels"
    READS = "reads"  # what the installs of live checkouts have read
    FILE_LISTS = "files"  # of whole commits, and which of their files later commits have changed
    READ_AHEAD = "read-ahead"  # the blocks of each image that jobs have read
    CHANGES = "changes"  # the tarballs and URLs that were seen to differ from a build's
    STEP_ANSWERS = "steps"  # the answers that the nodes of a job step share
    PINS = "pins"  # which build each pin holds
    MANIFESTS = "manifests"  # of builds that were removed, replaced or pinned
    PATCHES = "patches"  # the uncommitted changes that jobs ran with
    MARKS = "used"  # also pins, leases and traps


_KEY = "[0-9a-f]{16}"
_SLOT = f"(?:{STACK_PREFIX})?{_KEY}|(?:base|deps|source|wheels)-{_KEY}(?:-[0-9a-f]+)?"
# What each field of a file's name may be.
_FIELDS = {
    "key": _KEY,
    "name": f"{_KEY}-[0-9a-f]+",  # of a base, a layer or a build cache
    "snapshot": f"{_KEY}(?:-[0-9a-f]+)?",
    "slot": _SLOT,
    "marked": rf"(?:{_SLOT})(?:\.[0-9a-f]+)?",  # a slot, or a link in held/
    "work": f"{_SLOT}|submit-{_KEY}|file|clock",  # what a claim or an unfinished file is for
    "build": "[0-9a-f-]+",
    "unique": "[0-9a-f]+",
    "process": rf"{_KEY}-\d+",
    "runtime": "[a-z]+",
    "sha256": "[0-9a-f]{64}",
    "cluster": r"[\w-]+",
    "job": r"\d+",
    "owner": r"\d+|group",
}


class Name(NamedTuple):
    """How one kind of file is named. That gives both its path and the pattern that finds it."""

    area: Area
    template: str

    @property
    def pattern(self) -> re.Pattern[str]:
        def group(field: re.Match[str]) -> str:
            return f"(?P<{field[1]}>{_FIELDS[field[1]]})"

        return re.compile(re.sub(r"\{(\w+)\}", group, self.template.replace(".", r"\.")))


FAT_IMAGE = Name(Area.TOP, "fat-{key}.sqsh")
FAT_MANIFEST = Name(Area.TOP, "fat-{key}.json")
FAT_LOG = Name(Area.LOGS, "{key}.log")
STACK = Name(Area.STACKS, "{key}.sqsh")
STACK_MANIFEST = Name(Area.STACKS, "{key}.json")
STACK_LOG = Name(Area.STACKS, "{key}.log")
BASE = Name(Area.BASES, "{name}.sqsh")
REGISTRY_LAYER = Name(Area.BASES, "{name}.{runtime}-{sha256}")
LAYER = Name(Area.LAYERS, "{name}.sqsh")
WHEELS = Name(Area.WHEELS, "{name}.sqsh")
SNAPSHOT = Name(Area.SNAPSHOTS, "{snapshot}.tar")
# Format 2 stored some snapshots as differences, each with this link to a whole one.
SNAPSHOT_LINK = Name(Area.SNAPSHOTS, "{snapshot}.whole")
HELD_LINK = Name(Area.HELD, "{slot}.{unique}")
STUB = Name(Area.STUBS, "{slot}.{build}.sqsh")
KERNEL_STORE = Name(Area.KERNELS, "{owner}-{key}")
UNPUBLISHED_LOG = Name(Area.LOGS, "{key}.{unique}.log")
JOB_LOG = Name(Area.LOGS, "{key}.{unique}.sbatch.log")
JOB = Name(Area.LOGS, "{key}.{cluster}.job")
FAILURE = Name(Area.LOGS, "{key}.failed")
PATCH = Name(Area.PATCHES, "{key}.{unique}.patch")
CLAIMS = Name(Area.LOCKS, "{work}")
MARK = Name(Area.MARKS, "{marked}")
PIN = Name(Area.MARKS, "{slot}.pin")
LEASE = Name(Area.MARKS, "{slot}.lease.{cluster}.{job}")
TRAPS = Name(Area.MARKS, "{marked}.prune")
TRAP = Name(Area.MARKS, "{process}.{unique}")  # within TRAPS
UNFINISHED = Name(Area.UNFINISHED, "{work}.{process}.{unique}")
UNFINISHED_DIRECTORY = Name(Area.TOP, "directory.{process}.{unique}")  # it may become tmp/ itself
# Small JSON records, each named by a digest. Prune goes by a record's own time.
RECORDS = {
    area: Name(area, "{key}.json")
    for area in (
        Area.BASES,
        Area.SUMS,
        Area.READS,
        Area.FILE_LISTS,
        Area.READ_AHEAD,
        Area.CHANGES,
        Area.STEP_ANSWERS,
    )
}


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
            "wheels": "build cache",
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

    def path(self, kind: Name, /, **fields: str) -> Path:
        return self.root / kind.area / kind.template.format(**fields)

    def image(self, key: str) -> Slot:
        return Slot(key, self.path(FAT_IMAGE, key=key))

    def stack(self, key: str) -> Slot:
        """A layered entry: the commit's own layer, whose stamp names what it lies on."""
        return Slot(STACK_PREFIX + key, self.path(STACK, key=key))

    def base(self, name: str) -> Slot:
        return Slot(f"{Kind.BASE}-{name}", self.path(BASE, name=name))

    def layer(self, name: str) -> Slot:
        return Slot(f"{Kind.LAYER}-{name}", self.path(LAYER, name=name))

    def new_layer(self, key: str, step_identity: str) -> Slot:
        """The name includes `step_identity`, so that a prefix of it finds layers of any key."""
        return self.layer(f"{key}-{step_identity}{unique()}")

    def wheels(self, name: str) -> Slot:
        return Slot(f"{Kind.WHEELS}-{name}", self.path(WHEELS, name=name))

    def snapshot(self, name: str) -> Slot:
        """`name` is a key, or begins with one."""
        return Slot(f"{Kind.SNAPSHOT}-{name}", self.path(SNAPSHOT, snapshot=name))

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
        kind = STACK_MANIFEST if name.startswith(STACK_PREFIX) else FAT_MANIFEST
        return self.path(kind, key=key_of(name))

    def new_held_link(self, name: str) -> Path:
        return self.path(HELD_LINK, slot=name, unique=unique())

    def registry_layer(self, base: Slot, runtime: str, sha256: str) -> Path:
        """A download of the import `base`, in the form in which `runtime` keeps it."""
        return self.path(REGISTRY_LAYER, name=base.path.stem, runtime=runtime, sha256=sha256)

    def record(self, area: Area, name: str) -> Path:
        return self.path(RECORDS[area], key=name)

    def log(self, name: str) -> Path:
        """The log of the build that made the published fat image or layered entry."""
        return self.path(STACK_LOG if name.startswith(STACK_PREFIX) else FAT_LOG, key=key_of(name))

    def new_log(self, key: str) -> Path:
        return self.path(UNPUBLISHED_LOG, key=key, unique=unique())

    def new_job_log(self, key: str) -> Path:
        return self.path(JOB_LOG, key=key, unique=unique())

    def job_log(self, name: str) -> Path:
        """`name` is read from the shared cache, so only its last component is trusted."""
        return self.area(Area.LOGS) / os.path.basename(name)

    def job(self, key: str, cluster: str) -> Path:
        return self.path(JOB, key=key, cluster=cluster_label(cluster))

    def failure(self, key: str) -> Path:
        return self.path(FAILURE, key=key)

    def events(self, day: str) -> Path:
        """This user's events on this node."""
        host = re.sub(r"[^\w.-]", "_", os.uname().nodename)
        return self.area(Area.EVENTS) / f"{day}.{host}.{os.geteuid()}.jsonl"

    def claims(self, name: str) -> Path:
        return self.path(CLAIMS, work=name)

    def claim(self, name: str, number: int) -> Path:
        return self.claims(name) / f"claim.{number}"

    def flock(self, name: str) -> Path:
        return self.claims(name) / "flock"

    def mark(self, name: str) -> Path:
        return self.path(MARK, marked=name)

    def pin(self, name: str) -> Path:
        return self.path(PIN, slot=name)

    def stub(self, name: str, build: str) -> Path:
        return self.path(STUB, slot=name, build=build)

    def pin_record(self, name: str) -> Path:
        return self.area(Area.PINS) / f"{name}.json"

    def kept_manifest(self, key: str, build: str) -> Path:
        return self.area(Area.MANIFESTS) / f"{key}.{build}.json"

    def lease(self, name: str, cluster: str, job: str) -> Path:
        return self.path(LEASE, slot=name, cluster=cluster_label(cluster), job=job)

    def traps(self, name: str) -> Path:
        return self.path(TRAPS, marked=name)

    def new_trap(self, name: str) -> Path:
        return self.traps(name) / TRAP.template.format(process=this_process(), unique=unique())

    def temporary(self, name: str) -> Path:
        return self.path(UNFINISHED, work=name, process=this_process(), unique=unique())

    def _temporary_directory(self) -> Path:
        return self.path(UNFINISHED_DIRECTORY, process=this_process(), unique=unique())


def key_of(name: str) -> str:
    """The key in the name of a fat image's slot, or a layered entry's."""
    return name.removeprefix(STACK_PREFIX)


def cluster_label(cluster: str) -> str:
    """A cluster's name as it appears in the names of files."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", cluster)[:100] or "unknown"
