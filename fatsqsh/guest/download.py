"""Fetches the tarball from inside a job's container, where there is only urllib."""

from __future__ import annotations

import base64
import hashlib
import netrc
import os
import shutil
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from fatsqsh.guest.errors import Cause, InstallError


def obtain(address: str, target: Path) -> Path:
    if not address:
        raise InstallError(
            Cause.DOWNLOAD, "FATSQSH_TARBALL is not set in the container; export it before srun"
        )
    if urlsplit(address).scheme not in ("http", "https"):
        path = Path(unquote(urlsplit(address).path) if address.startswith("file://") else address)
        if not path.is_file():
            raise InstallError(
                Cause.DOWNLOAD,
                f"the tarball {path} is not in the container; add it to --container-mounts",
            )
        return path
    for pause in (1, 4, 0):
        try:
            download(address, target)
            return target
        except (OSError, HTTPException, ValueError) as error:
            # Other messages may quote the URL.
            problem = str(error) if isinstance(error, OSError) else type(error).__name__
            if (
                isinstance(error, urllib.error.HTTPError)
                and error.code < 500
                and error.code not in (408, 429)
            ):
                break
            time.sleep(pause)
    raise InstallError(
        Cause.DOWNLOAD, f"cannot download the tarball from {urlsplit(address).hostname}: {problem}"
    )


def download(address: str, target: Path) -> None:
    parts = urlsplit(address)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
    request = urllib.request.Request(quote(bare, safe="%/:?&=+,;@!$'()*[]~"))
    login = os.environ.get("FATSQSH_TARBALL_LOGIN") or netrc_login(parts.hostname or "")
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    if login:
        request.add_unredirected_header(
            "Authorization", "Basic " + base64.b64encode(login.encode()).decode()
        )
    with urllib.request.urlopen(request, timeout=60) as response, open(target, "wb") as file:
        shutil.copyfileobj(response, file, 1 << 20)
        if file.tell() < int(response.headers.get("Content-Length") or 0):
            raise OSError("the download was cut short")


def netrc_login(host: str) -> str:
    """`user:password` from the file where curl and requests look, or nothing."""
    with suppress(OSError, netrc.NetrcParseError, UnicodeError):
        entry = netrc.netrc(
            os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
        ).authenticators(host)
        if entry:
            return f"{entry[0]}:{entry[2]}"
    return ""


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
