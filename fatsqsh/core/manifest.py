"""What is recorded of an image: the stamp inside its file, and the manifest beside it.

The fields are in the order in which they are written. See core/records.py for their JSON.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fatsqsh.core.build_records import Replacement, Resolved, Revision
from fatsqsh.core.recipe import CacheScope
from fatsqsh.core.records import Record
from fatsqsh.core.request import FORMAT


class Part(Record, order=True):
    """The hash of one range of a file. A few consecutive parts are an image's checksum."""

    offset: int
    length: int
    sha256: str


class TarballValidators(Record, omit_defaults=True):
    """Values that show whether a tarball has changed without reading it. None means unknown."""

    location: str | None = None
    etag: str | None = None
    modified: str | int | None = None  # a Last-Modified header, or a file's time in nanoseconds
    size: int | None = None
    sha256: str | None = None  # decides if the other fields differ, but needs a full read


class UrlVersion(Record, omit_defaults=True):
    """The version that a requirement's URL pointed to, such as a git branch's commit."""

    url: str  # masked
    step: str
    version: str
    line: str | None = None  # the requirement, unless it spells out a secret


class Validators(Record):
    """The versions that a build saw of the inputs that can change while keeping their names."""

    tarball: TarballValidators | None = None
    base: str | None = None  # the digest in the registry
    git: str | None = None  # a hash of the checkout's commit and tag, if its build reads them
    urls: Sequence[UrlVersion] | None = None
    images: Mapping[str, str | None] | None = None  # the digests of a Dockerfile's other images


class LowerImage(Record, omit_defaults=True):
    """A base or layer below another image, with the id of the exact build that was used."""

    id: str = ""
    slot: str | None = None  # its name in the cache
    path: str | None = None  # of a base outside the cache


class JobStart(Record):
    """What a job needs of the request, so that --key can start the image without it."""

    source_dir: str = "/opt/src"
    job_env: Mapping[str, str] = {}
    had_tarball: bool = False
    checkout: str | None = None  # its path
    is_live: bool = False
    job_cache: Mapping[str, CacheScope] | None = None
    has_workdir: bool = False  # from a Dockerfile


class Stamp(Record, omit_defaults=True):
    """The record at the end of a cached squashfs, which decides whether it may be served."""

    format: int | None = None
    name: str | None = None  # of the slot that it was built for
    id: str | None = None  # differs between any two builds
    checksum: Sequence[Part] = ()
    install_seconds: float | None = None
    below: Sequence[LowerImage] | None = None  # the images below this one, the lowest first

    # Only an imported base has these.
    image: str | None = None  # its name in the registry
    digest: str | None = None

    # Only a fat image or a layered entry has these.
    validators: Validators | None = None
    replaced: Sequence[Replacement] | None = None  # packages of the base
    start: JobStart | None = None

    # Only a step's layer has these.
    # The versions that this layer's packages require of the source's wheels, such as app>=2.
    version_bounds: Sequence[str] | None = None
    inputs: Mapping[str, str] | None = None  # a short hash of each input, by its name
    resolved: Sequence[Resolved] | None = None  # the packages, if the step installs requirements
    # A later layer can be stored as a difference from this one only if it has the same options.
    install_options: str | None = None
    is_empty: bool = False  # the step changed no files, so the layers below are its result
    project: str | None = None  # a hash of the project whose build made it
    key: str | None = None  # of that build, which may have failed and so left no manifest


class LayerUse(Record):
    """The layer of one step, as it went into an image."""

    name: str = ""
    reused: bool = False
    step: str = ""


class Manifest(Record):
    """Describes an image to people. The image works without it, so any field may be unknown."""

    format: int = FORMAT
    key: str | None = None
    id: str | None = None
    fatsqsh: str | None = None  # the release that built it
    built: str | None = None
    host: str | None = None
    job: str | None = None
    runtime: str | None = None
    method: str | None = None
    method_reason: str | None = None  # why it was built the plain way
    layer: LayerUse | None = None  # the topmost
    layers: Sequence[LayerUse] = ()
    lies_on: Sequence[str] | None = None  # the slots below a layered entry, or grafted from one
    seconds: float | None = None
    install_seconds: float | None = None
    steps: Mapping[str, float] | None = None
    inputs: Mapping[str, Any] | None = None
    validators: Validators = Validators()
    tarball_sha256: str | None = None
    size: int | None = None
    checksum: Sequence[Part] = ()
    packages: Mapping[str, str | None] | None = None
    replaced: Sequence[Replacement] = ()
    owner: str | None = None  # the user who built it
    project: str | None = None
    requirements: Sequence[str] | None = None  # exact lines for what the install added to the base
    revision: Revision | None = None  # of its checkout

    @property
    def is_live(self) -> bool:
        return bool((self.inputs or {}).get("live"))

    @property
    def revision_of_its_code(self) -> Revision | None:
        """A live entry has none of the code."""
        return None if self.is_live else self.revision
