"""A caller's request, the cache key that is computed from it, and the answer.

Any change to how a key is made orphans every cache. tests/data/keys.json guards against that.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from fatsqsh.core.build_records import CheckoutOrigin, GitState, Replacement, Revision
from fatsqsh.core.constants import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.core.context import mask_json
from fatsqsh.core.dockerfile import Dockerfile
from fatsqsh.core.errors import Failure
from fatsqsh.core.job_setup import JobSetup
from fatsqsh.core.recipe import Recipe
from fatsqsh.core.records import Json, JsonObject
from fatsqsh.core.references import BaseImage, LocalFile, Reference, Url
from fatsqsh.core.units import DAY, HOUR, MINUTE, DiskShare
from fatsqsh.core.variables import Variable

FORMAT = 1
LAYERED_FORMAT = 2  # of a layered entry's files; the key still uses FORMAT

# The kinds of file, in git's spelling.
PLAIN = "100644"
EXECUTABLE = "100755"
LINK = "120000"


def digest(document: Any) -> str:
    """The first 16 hex digits of the SHA-256 of canonical JSON."""
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


class Checkout(NamedTuple):
    path: str
    content: str  # a hash of `files`; no other field goes into the key
    # For each name, its kind and its id as a git blob, such as "100644 e69de29…".
    # A context has whole modes for kinds, and its directories are listed too.
    # None for a builder job, which is told the content and reads only the snapshot.
    files: Mapping[str, str] | None = None
    # Each file's size when hashed. A file that has only grown since, like a log, is cut to it.
    sizes: Mapping[str, int] = MappingProxyType({})
    private_files: Sequence[str] = ()  # untracked, and unlike the others for their owner alone
    git: GitState | None = None  # None unless the project's build reads git's state
    is_live: bool = False  # jobs mount it, and `content` counts only what the install reads
    whole_content: str = ""  # of a live checkout: the hash of all of `files`
    # Of a live checkout whose build must observe the install: the hash of what the plan reads.
    planned_content: str = ""
    left_out: Sequence[str] = ()  # of a live checkout: untracked files that are large or private

    @property
    def origin(self) -> CheckoutOrigin:
        return CheckoutOrigin(self.path, self.git)

    def __str__(self) -> str:
        return f"the checkout {self.path}"

    def __repr__(self) -> str:
        return f"Checkout({self.path!r}, {self.content!r})"


class RuntimeName(StrEnum):
    AUTO = "auto"
    ENROOT = "enroot"
    BWRAP = "bwrap"


class Method(StrEnum):
    AUTO = "auto"
    GRAFT = "graft"
    PLAIN = "plain"


class Launcher(StrEnum):
    AUTO = "auto"
    PYXIS = "pyxis"
    ENROOT = "enroot"
    HOOK = "hook"


class Settings(NamedTuple):
    """The options that do not go into the key. Times are in seconds."""

    cache_dir: str
    work_dir: str | None = None
    node_cache: str | None = None
    node_cache_size: DiskShare = DiskShare(percent=20)
    runtime: RuntimeName = RuntimeName.AUTO
    method: Method = Method.AUTO
    refresh: bool = False
    offline: bool = False
    layered: bool = False
    unpack: bool = False
    read_ahead: bool = True
    kernel_cache: bool = False
    lock_timeout: float = 45 * MINUTE
    build_timeout: float = 2 * HOUR
    cache_timeout: float = 10
    network_timeout: float = 30
    takeover_after: float = MINUTE
    retry_after: float = 10 * MINUTE
    deps_max_age: float = DAY
    max_unpacked_size: int = MAX_UNPACKED_SIZE
    max_members: int = MAX_MEMBERS
    # No option sets these two. See bake/fallback.py.
    is_private: bool = False  # `cache_dir` serves one job on one node
    shared_cache_dir: str | None = None  # the cache whose layers a private one reuses

    @property
    def has_node_cache(self) -> bool:
        return bool(self.node_cache and any(self.node_cache_size))

    def with_node_cache_of(self, node: Settings) -> Settings:
        """A site may name a node cache on its compute nodes alone, where no caller reads it."""
        if self.node_cache or not any(self.node_cache_size):
            return self
        return self._replace(node_cache=node.node_cache, node_cache_size=node.node_cache_size)


class ExactEntry(NamedTuple):
    """What a request made with --key knows in place of the entry's inputs."""

    key: str
    had_tarball: bool
    has_workdir: bool


class Request(NamedTuple):
    """An image to find or build. Its source is a tarball, a checkout, or neither.

    With a Dockerfile, `checkout` has the files of the context that its instructions name.
    """

    base: BaseImage
    tarball: LocalFile | Url | None
    tarball_id: str | None
    sha256: str | None
    arch: str
    recipe: Recipe
    settings: Settings
    checkout: Checkout | None = None
    stale_build: str = ""  # for a builder job: the id of the image that its caller found stale
    exact: ExactEntry | None = None
    job: JobSetup | None = None  # None unless fatsqsh itself starts a job
    revision: Revision | None = None  # of the checkout, for a builder or a node that cannot ask git
    variables: Sequence[Variable] = ()  # those of the caller that decide what is installed
    option_files: Sequence[str] = ()  # the real paths of --recipe and --requirements
    readers: int = 0o777  # for a builder job: who may read the inputs that only its caller saw

    @property
    def source(self) -> LocalFile | Url | Checkout | None:
        return self.tarball or self.checkout

    @property
    def has_tarball(self) -> bool:
        return self.tarball is not None or bool(self.exact and self.exact.had_tarball)

    @property
    def dockerfile(self) -> Dockerfile | None:
        return self.recipe.dockerfile

    @property
    def installed_checkout(self) -> Checkout | None:
        """The checkout, if it has a place in the image. A Dockerfile puts its files anywhere."""
        return None if self.dockerfile else self.checkout

    @property
    def has_workdir(self) -> bool:
        """Whether a Dockerfile has said where jobs start."""
        told = self.exact or self.dockerfile
        return told is not None and told.has_workdir

    @property
    def other_images(self) -> Mapping[str, BaseImage]:
        return self.dockerfile.other_images if self.dockerfile else {}

    def taken_offline(self) -> Request:
        """The same request, for which no server is asked."""
        return self._replace(settings=self.settings._replace(offline=True))

    def as_layered(self) -> Request:
        """The same request, which takes a layered entry as well as a fat image."""
        return self._replace(settings=self.settings._replace(layered=True))

    def missing_files(self) -> list[Reference]:
        """The local inputs that the key identifies by size and times, but that do not exist."""
        keyed: list[Reference] = [self.base, *self.other_images.values()]
        if self.tarball and not self.tarball_id:
            keyed.append(self.tarball)
        return [reference for reference in keyed if reference.is_missing]

    @property
    def key(self) -> str:
        if self.exact:
            return self.exact.key
        return digest(self._key_inputs())

    @property
    def is_live(self) -> bool:
        return self.checkout is not None and self.checkout.is_live

    @property
    def is_observed(self) -> bool:
        return self.checkout is not None and bool(self.checkout.planned_content)

    @property
    def git_state(self) -> str | None:
        """A hash of the git state. Checkouts with one key may differ in commit, and so version."""
        if self.checkout and self.checkout.git:
            return digest(self.checkout.git)
        return None

    @property
    def snapshot_name(self) -> str:
        if self.checkout and self.checkout.is_live:
            return f"{self.key}-{digest([self.git_state, self.checkout.whole_content])}"
        if self.git_state:
            return f"{self.key}-{self.git_state}"
        return self.key

    def inputs(self) -> JsonObject:
        """The key's inputs, as a manifest may show them."""
        keyed = self._key_inputs()
        shown = mask_json(keyed)
        if shown.get("tarball") != keyed.get("tarball"):
            # A hash stands in for the query's values, which are masked.
            shown["tarball"]["query-hash"] = digest(keyed["tarball"])[:8]
        if self.checkout:
            shown["source"]["path"] = self.checkout.path
        if self.dockerfile:
            shown["dockerfile"] = mask_json(self.dockerfile.shown())
        if "variables" in shown:
            shown["variables"] = {one.name: one.shown for one in self.variables if one.value}
        for number, step in enumerate(self.recipe.install.steps):
            shown["install"]["steps"][number]["name"] = step.name
        del shown["format"]
        return {**shown, "profiles": list(self.recipe.profiles)}

    def _key_inputs(self) -> JsonObject:
        tarball: Json = None
        if self.tarball_id:
            tarball = {"id": self.tarball_id}
        elif self.tarball:
            tarball = self.tarball.identity()
        document: JsonObject = {
            "format": FORMAT,
            "base": self.base.identity(),
            "tarball": tarball,
            "source": self.checkout and {"content": self.checkout.content},
            "live": self.is_live,
            "sha256": self.sha256,
            "arch": self.arch,
            "dockerfile": self.dockerfile and self.dockerfile.keyed(),
            "install": self.recipe.keyed(),
            "variables": {one.name: one.identity for one in self.variables if one.value},
        }
        return {name: value for name, value in document.items() if value}


class Status(StrEnum):
    HIT = "hit"
    BUILT = "built"
    MISS = "miss"
    FALLBACK = "fallback"


class Answer(NamedTuple):
    status: Status
    key: str
    base: str = ""  # of a miss or a fallback: the base's file, or its name as pyxis spells it
    failure: Failure | None = None
    job: str = ""  # the builder that `submit --no-wait` left running
    replaced: Sequence[Replacement] = ()  # packages of the base
    slot: str = ""  # the name under which the cache keeps the entry, or else the base
    build: str = ""  # the id of the entry, which differs between any two builds
    snapshot_slot: str = ""  # the name of the checkout's snapshot, which a fallback needs
    stack: Sequence[str] = ()  # the entry's files, the lowest first. A fat image is only one
    stand_in: str = ""  # one file that stands for a whole stack, such as a stub

    @property
    def slots(self) -> list[str]:
        """The slots that prune must spare until the job has started."""
        return [slot for slot in (self.slot, self.snapshot_slot) if slot]

    @property
    def image(self) -> str:
        """What to give pyxis. It cannot stack layers, so of those it gets only the base."""
        return self.stand_in or [*self.stack, self.base][0]

    @property
    def layers(self) -> Sequence[str]:
        """The stack, if `image` does not have all of it."""
        return () if self.skip_install else self.stack

    @property
    def stack_paths(self) -> list[Path]:
        return [Path(image) for image in self.stack]

    @property
    def is_baked(self) -> bool:
        return self.status in (Status.HIT, Status.BUILT)

    @property
    def skip_install(self) -> bool:
        """Whether `image` has everything installed."""
        return self.is_baked and (len(self.stack) == 1 or bool(self.stand_in))

    def stacked(self) -> Answer:
        """The answer as seen by a job whose root has all the layers mounted."""
        if not self.layers:
            return self
        return self._replace(stand_in=self.stack[-1])

    def variables(self) -> dict[str, str]:
        return {
            "FATSQSH_IMAGE": self.image,
            "SKIP_INSTALL": str(int(self.skip_install)),
            "FATSQSH_KEY": self.key,
            "FATSQSH_STATUS": self.status,
        }
