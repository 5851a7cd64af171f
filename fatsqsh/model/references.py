"""What `--base` and `--tarball` name, with every spelling of one thing reduced to one value."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from fatsqsh.support.errors import UsageError
from fatsqsh.support.masking import hide_passwords, mask_urls

DOCKER_HUB = "registry-1.docker.io"
DOCKER_HUB_NAMES = ("docker.io", "index.docker.io", DOCKER_HUB)

_HOST = re.compile(r"[a-z0-9][a-z0-9.-]*(:[0-9]{1,5})?")
_NAME = re.compile(
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?!sha256:)(?P<tag>\w[\w.-]{0,127}))?(?:[@:](?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)

_TOKENS = r"access_token|private_token|job_token"
# A vendor's signing parameters are dropped only where its signature is present: elsewhere `se` or `expires` may
# well pick the file. Each row is the names that must be present, and the names that are then dropped.
_SIGNATURES = (
    (
        {"x-amz-signature"},
        r"x-amz-(algorithm|credential|date|expires|signedheaders|signature|security-token|content-sha256|region-set)",
    ),
    ({"signature", "awsaccesskeyid"}, r"signature|awsaccesskeyid|expires|x-amz-security-token"),
    ({"x-goog-signature"}, r"x-goog-(algorithm|credential|date|expires|signedheaders|signature)"),
    ({"signature", "googleaccessid"}, r"signature|googleaccessid|expires"),
    (
        {"sig", "sv"},
        r"sig|sv|ss|srt|sr|sp|st|se|sip|spr|si|sdd|ses|skoid|sktid|skt|ske|sks|skv|saoid|suoid|scid",
    ),
    ({"signature", "key-pair-id"}, r"signature|key-pair-id|expires|policy|hash-algorithm"),
)


class LocalFile(NamedTuple):
    """A file as it was when the call began. `state` is its size, mtime and ctime, or None if it was not there."""

    path: str
    state: tuple[int, int, int] | None

    @classmethod
    def at(cls, path: str) -> LocalFile:
        path = os.path.realpath(path)
        try:
            status = os.stat(path)
        except OSError:
            return cls(path, None)
        return cls(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def identity(self) -> dict[str, Any]:
        return {
            "path": self.path,
            **dict(zip(("size", "mtime", "ctime"), self.state or (), strict=False)),
        }

    def __str__(self) -> str:
        return self.path


class RegistryImage(NamedTuple):
    host: str
    repository: str
    version: str  # a tag, or sha256:…
    user: str = ""

    @property
    def pinned(self) -> bool:
        return self.version.startswith("sha256:")

    def identity(self) -> dict[str, Any]:
        return {"image": str(self)}

    def for_pyxis(self) -> str:
        """The one spelling that Enroot 3 and 4 both read, for a digest too."""
        user = f"{self.user}@" if self.user else ""
        return f"{user}{self.host}#{self.repository}:{self.version}"

    def __str__(self) -> str:
        host = "docker.io" if self.host == DOCKER_HUB else self.host
        return f"{host}/{self.repository}{'@' if self.pinned else ':'}{self.version}"


class Url(NamedTuple):
    """An HTTP address. `secret` is the address as given; printing the object masks it."""

    secret: str

    @property
    def location(self) -> str:
        """Scheme, host and path."""
        parts = urlsplit(self.secret)
        host = (
            parts.netloc.rpartition("@")[2]
            .lower()
            .removesuffix(":443" if parts.scheme == "https" else ":80")
        )
        path = re.sub(r"%(2[BbDdEe]|5[Ff]|7[Ee]|20)", lambda escape: unquote(escape[0]), parts.path)
        return f"{parts.scheme}://{host}{path or '/'}"

    def identity(self) -> dict[str, Any]:
        parameters = [part for part in urlsplit(self.secret).query.split("&") if part]
        names = [unquote(part.partition("=")[0]).lower() for part in parameters]
        dropped = "|".join(
            [_TOKENS, *(pattern for needed, pattern in _SIGNATURES if needed <= set(names))]
        )
        query = "&".join(
            part
            for part, name in zip(parameters, names, strict=True)
            if not re.fullmatch(dropped, name)
        )
        return {"url": f"{self.location}?{query}" if query else self.location}

    def __str__(self) -> str:
        return mask_urls(self.identity()["url"])

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"


def is_local_base(text: str) -> bool:
    return text.startswith(("/", ".")) or (text.endswith(".sqsh") and "://" not in text)


def parse_base(text: str) -> LocalFile | RegistryImage:
    text = _clean(text)
    if is_local_base(text):
        return LocalFile.at(text)
    name, user = text.removeprefix("docker://"), ""
    if match := re.fullmatch(r"([^@/#]+)@(?!sha256:)(.+)", name):
        user, name = match.groups()
    if ":" in user:
        raise UsageError("the base must not hold a password; put it in Enroot's .credentials file")
    first, slash, rest = name.partition("/")
    if "#" in name:
        host, name = name.split("#", 1)
    elif slash and (first == "localhost" or "." in first or ":" in first):
        host, name = first, rest
    else:
        host = DOCKER_HUB
    host, match = host.lower(), _NAME.fullmatch(name)
    if not match or not _HOST.fullmatch(host) or not re.fullmatch(r"[\w.$+%-]*", user):
        raise UsageError(
            f"the base {text!r} is neither a registry image (host/repository:tag, in lower case) "
            "nor a local image (a path that starts with / or . or ends in .sqsh)"
        )
    repository = match["repository"]
    if host in DOCKER_HUB_NAMES:
        host, repository = DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
    return RegistryImage(host, repository, match["digest"] or match["tag"] or "latest", user)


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
        f"the tarball's {text.partition(':')[0]}:// address cannot be used; give an http(s):// URL "
        "(with / ? # in a password percent-encoded), a file:/// URL or a path"
    )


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
            "the base or the tarball is blank or holds a control character; give one name on one line"
        )
    return text
