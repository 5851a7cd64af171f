"""What a caller asks for, and how patient it is."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from fatsqsh.guest.common import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.model.checkout import Checkout
from fatsqsh.model.key import FORMAT, digest
from fatsqsh.model.recipe import Recipe
from fatsqsh.model.references import LocalFile, Reference, RegistryImage, Url
from fatsqsh.support.masking import mask_json
from fatsqsh.support.records import Json, JsonObject
from fatsqsh.support.units import DAY, HOUR, MINUTE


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


class Settings(NamedTuple):
    """Everything that has no part in the key. Times are in seconds."""

    cache_dir: str
    work_dir: str | None = None
    runtime: RuntimeName = RuntimeName.AUTO
    method: Method = Method.AUTO
    refresh: bool = False
    layered: bool = False
    unpack: bool = False
    lock_timeout: float = 45 * MINUTE
    build_timeout: float = 2 * HOUR
    cache_timeout: float = 10
    network_timeout: float = 30
    takeover_after: float = MINUTE
    retry_after: float = 10 * MINUTE
    deps_max_age: float = DAY
    max_unpacked_size: int = MAX_UNPACKED_SIZE
    max_members: int = MAX_MEMBERS


class Request(NamedTuple):
    """Its source is a tarball, a checkout, or neither."""

    base: LocalFile | RegistryImage
    tarball: LocalFile | Url | None
    tarball_id: str | None
    sha256: str | None
    arch: str
    recipe: Recipe
    settings: Settings
    checkout: Checkout | None = None

    @property
    def source(self) -> LocalFile | Url | Checkout | None:
        return self.tarball or self.checkout

    def missing_files(self) -> list[Reference]:
        """Those that count in the key by their size and times, but do not exist."""
        keyed: list[Reference] = [self.base]
        if self.tarball and not self.tarball_id:
            keyed.append(self.tarball)
        return [reference for reference in keyed if reference.is_missing]

    @property
    def key(self) -> str:
        return digest(self._keyed())

    def inputs(self) -> JsonObject:
        """The key's inputs, as a manifest may show them."""
        keyed = self._keyed()
        shown = mask_json(keyed)
        if shown.get("tarball") != keyed.get("tarball"):
            # A hash stands in for the query's values, which are masked.
            shown["tarball"]["query-hash"] = digest(keyed["tarball"])[:8]
        if self.checkout:
            shown["source"]["path"] = self.checkout.path
        for number, step in enumerate(self.recipe.install.steps):
            shown["install"]["steps"][number]["name"] = step.name
        del shown["format"]
        return {**shown, "profiles": list(self.recipe.profiles)}

    def _keyed(self) -> JsonObject:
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
            "sha256": self.sha256,
            "arch": self.arch,
            "install": self.recipe.keyed(),
        }
        return {name: value for name, value in document.items() if value}
