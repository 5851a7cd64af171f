"""Gets the tarball inside a job's container, and checks it."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Mapping
from urllib.parse import unquote, urlsplit

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.source_variables import HEADER_VARIABLE

_DEFAULT_TIMEOUT = 60
_HEADER = re.compile(r"([A-Za-z0-9_-]+):[ \t]*([!-~][ -~]*)")


def origin_headers(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's own header for the tarball's server, if there is one."""
    text = environ.get(HEADER_VARIABLE, "").strip()
    if not text:
        return {}
    header = _HEADER.fullmatch(text)
    if not header:
        example = "Authorization: Bearer TOKEN"
        message = f"{HEADER_VARIABLE} must be one line of ASCII, such as '{example}'"
        raise InstallError(Cause.USAGE, message)
    return {header[1]: header[2]}


def header_secrets(environ: Mapping[str, str]) -> list[str]:
    """A server may quote the token without the word before it, such as Bearer."""
    secrets = []
    for value in origin_headers(environ).values():
        secrets += [value, value.split(maxsplit=1)[-1]]
    return secrets


def obtain(address: str, target: Path) -> Path:
    """The tarball's file. That is `target` if it has to be downloaded."""
    if not address:
        raise InstallError(
            Cause.DOWNLOAD, "FATSQSH_TARBALL is not set in the container; export it before srun"
        )
    parts = urlsplit(address)
    if parts.scheme in ("http", "https"):
        _download(address, target)
        return target
    path = Path(address)
    if address.startswith("file://"):
        path = Path(unquote(parts.path))
    if not path.is_file():
        raise InstallError(
            Cause.DOWNLOAD,
            f"the tarball {path} is not in the container; add it to --container-mounts",
        )
    return path


def _download(address: str, target: Path) -> None:
    # Imported here, so that a job on a baked image does not wait for the network's modules.
    from fatsqsh.guest.network import access
    from fatsqsh.guest.network.connection import Unreachable
    from fatsqsh.guest.network.remote import RemoteFile
    from fatsqsh.guest.network.transfer import Observer, Transfer

    of_the_host = os.environ.get(access.TRUSTED, "").splitlines()
    certificates = [path for path in of_the_host if os.path.exists(path)]
    remote = RemoteFile(
        address,
        os.environ,
        certificates or access.trusted_certificates(os.environ),
        timeout=float(os.environ.get(access.TIMEOUT) or _DEFAULT_TIMEOUT),
        login=os.environ.get(access.LOGIN, ""),
        origin_headers=origin_headers(os.environ),
    )
    try:
        Transfer(remote, Observer()).save(target)
    except Unreachable as error:
        host = urlsplit(address).hostname
        message = f"cannot download the tarball from {host}: {error}"
        raise InstallError(Cause.DOWNLOAD, message) from None


def check_sha256(path: Path, expected: str) -> None:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    require_sha256(digest.hexdigest(), expected)


def require_sha256(found: str, expected: str | None) -> None:
    if expected and found != expected:
        raise InstallError(
            Cause.CHECKSUM,
            f"the tarball's sha256 is {found}, not {expected}; check the URL and --sha256",
        )
