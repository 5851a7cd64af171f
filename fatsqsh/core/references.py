"""Parses `--base`, `--tarball`, `--arch` and `--sha256`. Equivalent spellings give one value."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol
from urllib.parse import unquote, urlsplit

from fatsqsh.core.constants import HEADER_VARIABLE
from fatsqsh.core.context import hide_passwords
from fatsqsh.core.errors import UsageError
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.records import Record

DOCKER_HUB = "registry-1.docker.io"
DOCKER_HUB_NAMES = ("docker.io", "index.docker.io", DOCKER_HUB)

_HOST = re.compile(r"[a-z0-9][a-z0-9.-]*(:[0-9]{1,5})?")
_NAME = re.compile(
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?!sha256:)(?P<tag>\w[\w.-]{0,127}))?(?:[@:](?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)

_IMAGE_SUFFIXES = (".squashfs", ".sqfs", ".sqshfs", ".squash", ".sfs", ".img")

_TOKENS = "access_token|private_token|job_token"

Identity = dict[str, str | int]


_HEADER = re.compile(r"([A-Za-z0-9_-]+):[ \t]*([!-~][ -~]*)")


class _Signature(NamedTuple):
    """The query parameters of one vendor's signed URLs, which are left out of the key.

    They are dropped only from a URL that has the signature, because in another URL `se` or
    `expires` may select the file.
    """

    present: str  # the parameters that identify the scheme, separated by spaces
    dropped: str  # a regular expression for the parameters to drop


_SIGNATURES = (
    _Signature(
        "x-amz-signature",
        "x-amz-(algorithm|credential|date|expires|signedheaders|signature|security-token"
        "|content-sha256|region-set)",
    ),
    _Signature("signature awsaccesskeyid", "signature|awsaccesskeyid|expires|x-amz-security-token"),
    _Signature(
        "x-goog-signature", "x-goog-(algorithm|credential|date|expires|signedheaders|signature)"
    ),
    _Signature("signature googleaccessid", "signature|googleaccessid|expires"),
    _Signature(
        "sig sv",
        "sig|sv|ss|srt|sr|sp|st|se|sip|spr|si|sdd|ses|skoid|sktid|skt|ske|sks|skv|saoid|suoid|scid",
    ),
    _Signature("signature key-pair-id", "signature|key-pair-id|expires|policy|hash-algorithm"),
)


class Reference(Protocol):
    """The name of a base or a tarball. Printing it shows no secret."""

    @property
    def address(self) -> str:
        """The full name for other programs. It may hold secrets: keep it off command lines."""

    @property
    def is_missing(self) -> bool:
        """Whether the file was known not to exist when the call began."""

    def identity(self) -> Identity:
        """What this reference contributes to the key."""


class FileState(NamedTuple):
    size: int
    mtime: int  # in nanoseconds
    ctime: int


class LocalFile(Record, tag=True):
    """A file as it was when the call began."""

    path: str
    state: FileState | None  # None if it was not there

    @classmethod
    def at(cls, path: str) -> LocalFile:
        path = os.path.realpath(path)
        try:
            status = os.stat(path)
        except OSError:
            return cls(path, None)
        return cls(path, FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    @property
    def address(self) -> str:
        return self.path

    @property
    def is_missing(self) -> bool:
        return self.state is None

    def identity(self) -> Identity:
        if self.state is None:
            return {"path": self.path}
        size, mtime, ctime = self.state
        return {"path": self.path, "size": size, "mtime": mtime, "ctime": ctime}

    def __str__(self) -> str:
        return self.path


class RegistryImage(Record, tag=True):
    host: str
    repository: str
    version: str  # a tag, or sha256:…
    user: str = ""

    @property
    def pinned(self) -> bool:
        return self.version.startswith("sha256:")

    @property
    def address(self) -> str:
        return self.for_pyxis()

    @property
    def is_missing(self) -> bool:
        return False

    def identity(self) -> Identity:
        return {"image": str(self)}

    def for_pyxis(self) -> str:
        """The one spelling that Enroot 3 and 4 both read, for a digest too."""
        name = f"{self.host}#{self.repository}:{self.version}"
        if self.user:
            return f"{self.user}@{name}"
        return name

    def __str__(self) -> str:
        host = self.host
        if host == DOCKER_HUB:
            host = "docker.io"
        if self.pinned:
            return f"{host}/{self.repository}@{self.version}"
        return f"{host}/{self.repository}:{self.version}"


class Scratch(Record, tag=True):
    """The empty image of a Dockerfile's `FROM scratch`."""

    @property
    def address(self) -> str:
        return "scratch"

    @property
    def is_missing(self) -> bool:
        return False

    def identity(self) -> Identity:
        return {"image": self.address}

    def __str__(self) -> str:
        return self.address


BaseImage = LocalFile | RegistryImage | Scratch


class Url(Record, tag=True):
    """An HTTP address. `secret` is the address as given; printing the object masks it."""

    secret: str

    @property
    def location(self) -> str:
        """Scheme, host and path."""
        parts = urlsplit(self.secret)
        default_port = {"http": ":80", "https": ":443"}[parts.scheme]
        host = parts.netloc.rpartition("@")[2].lower().removesuffix(default_port)
        # Tools disagree on whether to escape + - . _ ~ and the space.
        path = re.sub(r"%(2[BbDdEe]|5[Ff]|7[Ee]|20)", lambda escape: unquote(escape[0]), parts.path)
        return f"{parts.scheme}://{host}{path or '/'}"

    @property
    def address(self) -> str:
        return self.secret

    @property
    def is_missing(self) -> bool:
        return False

    def identity(self) -> Identity:
        return {"url": self._without_credentials()}

    def _without_credentials(self) -> str:
        def name_of(parameter: str) -> str:
            return unquote(parameter.partition("=")[0]).lower()

        parameters = [part for part in urlsplit(self.secret).query.split("&") if part]
        names = set(map(name_of, parameters))
        dropped = _TOKENS
        for signature in _SIGNATURES:
            if names.issuperset(signature.present.split()):
                dropped += f"|{signature.dropped}"
        kept = [part for part in parameters if not re.fullmatch(dropped, name_of(part))]
        if not kept:
            return self.location
        return f"{self.location}?{'&'.join(kept)}"

    def __str__(self) -> str:
        return mask_urls(self._without_credentials())

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"


def is_local_base(text: str) -> bool:
    if text.startswith(("/", ".")):
        return True
    if "://" in text:
        return False
    if text.endswith(".sqsh"):
        return True
    if not _is_registry_name(text):
        return os.path.isfile(text)
    if not text.endswith(_IMAGE_SUFFIXES) or re.search(r"[:#@]", text):
        return False
    # Docker Hub's own images have no such names, but team/base.img may be a repository.
    return "/" not in text or os.path.isfile(text)


def _is_registry_name(text: str) -> bool:
    try:
        parse_registry_image(text)
    except UsageError:
        return False
    return True


def parse_base(text: str) -> LocalFile | RegistryImage:
    text = _clean(text)
    if is_local_base(text):
        return LocalFile.at(text)
    return parse_registry_image(text)


def parse_registry_image(text: str) -> RegistryImage:
    name = text.removeprefix("docker://")
    user = ""
    # The user may be an e-mail address, and so have an @ of its own.
    if match := re.fullmatch(r"([^/#]+)@(?!sha256:)(.+)", name):
        user, name = match.groups()
    if ":" in user:
        raise UsageError("the base must not hold a password; put it in Enroot's .credentials file")
    host, name = _split_host(name)
    match = _NAME.fullmatch(name)
    if not match or not _HOST.fullmatch(host) or not re.fullmatch(r"[\w.$+%@-]*", user):
        raise UsageError(
            f"the base {text!r} is neither a registry image "
            "(host/repository:tag, in lower case) "
            "nor a local image (a path that starts with / or . or ends in .sqsh or .squashfs)"
        )
    repository = match["repository"]
    if host in DOCKER_HUB_NAMES:
        host = DOCKER_HUB
        if "/" not in repository:
            repository = f"library/{repository}"
    return RegistryImage(host, repository, match["digest"] or match["tag"] or "latest", user)


def _split_host(name: str) -> tuple[str, str]:
    """Split Enroot's host#name, or Docker's host/name if the first part looks like a host."""
    if "#" in name:
        host, _, rest = name.partition("#")
        return host.lower(), rest
    first, slash, rest = name.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        return first.lower(), rest
    return DOCKER_HUB, name


def parse_tarball(text: str) -> LocalFile | Url:
    text = _clean(text)
    if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
        return LocalFile.at(text)
    hide_passwords(text)
    try:
        parts = urlsplit(text)
        if parts.scheme == "file" and parts.netloc in ("", "localhost"):
            return LocalFile.at(_clean(unquote(parts.path, errors="surrogateescape")))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return Url(text)
    except ValueError:
        pass
    # A URL that cannot be parsed cannot be masked either, so only its scheme is shown.
    raise UsageError(
        f"the tarball's {text.partition(':')[0]}:// address cannot be used; "
        "give an http(s):// URL (with / ? # in a password percent-encoded), "
        "a file:/// URL or a path"
    )


def origin_headers(environ: Mapping[str, str]) -> dict[str, str]:
    """The header that the user has set for the tarball's server, if any."""
    text = environ.get(HEADER_VARIABLE, "").strip()
    if not text:
        return {}
    header = _HEADER.fullmatch(text)
    if not header:
        example = "Authorization: Bearer TOKEN"
        message = f"{HEADER_VARIABLE} must be one line of ASCII, such as '{example}'"
        raise UsageError(message)
    return {header[1]: header[2]}


def header_secrets(environ: Mapping[str, str]) -> list[str]:
    """The header's value, and also the bare token, which a server may quote without "Bearer"."""
    secrets = []
    for value in origin_headers(environ).values():
        secrets += [value, value.split(maxsplit=1)[-1]]
    return secrets


def parse_arch(text: str) -> str:
    name = text.strip().lower()
    name = {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)
    if name not in ("x86_64", "aarch64", "ppc64le", "riscv64", "s390x"):
        raise UsageError(
            f"{text!r} is not an architecture; use x86_64 (amd64), aarch64 (arm64) or ppc64le"
        )
    return name


def docker_arch(arch: str) -> str:
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(arch, arch)


def parse_sha256(text: str) -> str:
    digits = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise UsageError(
            f"{text!r} is not a SHA-256 checksum; give the 64 hex digits that sha256sum prints"
        )
    return digits


def _clean(text: str) -> str:
    """Drop the line end that `$(cat file)` and CI variables leave on a name."""
    text = text.strip()
    if not text or re.search(r"[\x00-\x1f\ud800-\udc7f\udd00-\udfff]", text):
        raise UsageError(
            "the base or the tarball is blank or holds a control character; "
            "give one name on one line"
        )
    return text
