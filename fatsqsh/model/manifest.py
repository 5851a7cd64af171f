"""What is recorded of an image: the stamp inside its file, and the manifest beside it.

The fields are in the order in which they are written. See support/records.py for their JSON.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fatsqsh.guest.replacement import Replacement
from fatsqsh.guest.resolved import Resolved
from fatsqsh.model.key import FORMAT
from fatsqsh.support.records import Json, JsonObject, Nullable, to_json


class Part(NamedTuple):
    """The hash of one range of a file. A few consecutive parts are an image's checksum."""

    offset: int
    length: int
    sha256: str


class TarballValidators(NamedTuple):
    """What tells whether a tarball has changed, without reading it. None is not known."""

    location: str | None = None
    etag: str | None = None
    modified: str | int | None = None  # a Last-Modified header, or a file's time in nanoseconds
    size: int | None = None
    sha256: str | None = None  # settles it where the others differ, at the price of reading it


class Validators(NamedTuple):
    """What a build saw of those inputs that can change under their names."""

    tarball: TarballValidators | None = None
    base: Nullable[str] = None  # the digest in the registry


class Support(NamedTuple):
    """An image that another lies on, and which build of it."""

    id: str = ""
    slot: str | None = None  # its name in the cache
    path: str | None = None  # of a base outside the cache


class Stamp(NamedTuple):
    """What decides whether an image, an imported base or a layer may be served."""

    format: int = FORMAT
    name: str | None = None  # of the slot that it was built for
    id: str | None = None  # differs between any two builds
    checksum: Sequence[Part] = ()
    validators: Validators | None = None  # only of an image
    install_seconds: float | None = None  # of an image or a layer
    replaced: Sequence[Replacement] | None = None  # of an image
    demands: Sequence[str] | None = None  # of a layer: the versions it needs of a source's wheels
    inputs: Mapping[str, str] | None = None  # of a layer: a short hash for each, by its name
    image: str | None = None  # of an imported base: its name in the registry
    digest: str | None = None  # of an imported base
    # Of a layered entry: the base, then each layer. Of a difference: the step's earlier layers.
    below: Sequence[Support] | None = None
    resolved: Sequence[Resolved] | None = None  # of a layer of requirements: its packages
    setting: str | None = None  # of such a layer: only one with the same may be made from it
    is_empty: bool | None = None  # of such a layer: it is no different from those `below`

    def as_json(self) -> JsonObject:
        document = to_json(self)
        if self.image:  # an imported base states its digest even where it is not known
            document["digest"] = self.digest
        return document


class LayerUse(NamedTuple):
    """The layer of one step, as it went into an image."""

    name: str = ""
    reused: bool = False
    step: str = ""


class Manifest(NamedTuple):
    """Describes an image to people. The image works without it, so any field may be unknown."""

    format: int = FORMAT
    key: str | None = None
    id: str | None = None
    fatsqsh: str | None = None  # the release that built it
    built: str | None = None
    host: str | None = None
    job: Nullable[str] = None
    runtime: str | None = None
    method: str | None = None
    method_reason: str | None = None  # why it was built the plain way
    layer: Nullable[LayerUse] = None  # the topmost
    layers: Sequence[LayerUse] = ()
    seconds: float | None = None
    install_seconds: float | None = None
    steps: Mapping[str, float] | None = None
    inputs: Mapping[str, Json] | None = None
    validators: Validators = Validators()
    tarball_sha256: str | None = None
    size: int | None = None
    checksum: Sequence[Part] = ()
    packages: Mapping[str, str | None] | None = None
    replaced: Sequence[Replacement] = ()

    def as_json(self) -> JsonObject:
        document = to_json(self)
        if self.method == "plain":  # only a graft can have a layer
            del document["layer"]
        return document
