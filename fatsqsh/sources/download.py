"""Downloads a tarball on the host, into a file that another thread can read as it grows."""

from __future__ import annotations

import io
import threading
from http.client import HTTPException
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from fatsqsh.core import context, report, tasks
from fatsqsh.core.context import hide, hide_passwords
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import TarballValidators
from fatsqsh.core.references import Url
from fatsqsh.core.units import MIB
from fatsqsh.core.version import __version__
from fatsqsh.portable.download import Observer, Transfer
from fatsqsh.portable.errors import Cause
from fatsqsh.portable.http import RemoteFile, Unreachable, Version
from fatsqsh.portable.http_settings import netrc_login, trusted_certificates
from fatsqsh.portable.variables import PROXIES, origin_headers


class _Reporter(Observer):
    def advanced(self, done: int, total: int | None) -> None:
        tasks.checkpoint()
        report.progress("download", done, total)

    def pause(self, seconds: float, why: str) -> None:
        report.note(f"download: {why}")
        tasks.sleep(seconds)


def probe_url(url: Url, timeout: float) -> TarballValidators | None:
    """The URL's validators now, if the server gives an answer."""
    try:
        version = _remote(url, timeout).probe()
    except (Unreachable, OSError, HTTPException, ValueError):
        return None
    if version is None:
        return None
    return _validators(url, version)


def download_url(url: Url, timeout: float, file: BinaryIO | None) -> TarballValidators:
    """Download the URL into `file`. Without a file, only compute the checksum."""
    transfer = Transfer(_remote(url, timeout), _Reporter())
    try:
        transfer.run(file)
    except Unreachable as error:
        raise Failure(Cause.DOWNLOAD, f"cannot download {url}: {error}") from None
    return _validators(url, transfer.version)._replace(sha256=transfer.sha256)


def _remote(url: Url, timeout: float) -> RemoteFile:
    environ = context.environ()
    for name in PROXIES:
        hide_passwords(environ.get(name, ""))
    login = netrc_login(urlsplit(url.address).hostname or "", environ)
    hide(login.partition(":")[2])
    certificates = trusted_certificates(environ)
    headers = origin_headers(environ)
    agent = f"fatsqsh/{__version__}"
    return RemoteFile(url.address, environ, certificates, timeout, login, headers, agent)


def _validators(url: Url, version: Version) -> TarballValidators:
    return TarballValidators(url.location, version.etag, version.modified, version.size)


class StartedOver(Exception):
    """The download restarted instead of resuming, so the bytes read so far may be outdated."""


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_started_over = False
        self.is_complete = False
        self.has_grown = threading.Event()
        path.touch()

    def writer(self) -> BinaryIO:
        return io.BufferedWriter(_Writer(self))

    def reader(self) -> BinaryIO:
        """A reader that waits for more data until the download is complete."""
        return io.BufferedReader(_Reader(self), MIB)

    def complete(self) -> None:
        self.is_complete = True
        self.has_grown.set()

    def wait_for_more(self) -> None:
        self.has_grown.wait(tasks.TICK)
        self.has_grown.clear()
        tasks.checkpoint()


class _Writer(io.FileIO):
    def __init__(self, growing: GrowingFile) -> None:
        super().__init__(growing.path, "w")
        self._growing = growing
        self._has_written = False

    def write(self, data: Any) -> int:
        self._has_written = True
        count = super().write(data)
        self._growing.has_grown.set()
        return count

    def truncate(self, size: int | None = None) -> int:
        if self._has_written:
            self._growing.has_started_over = True
        return super().truncate(size)


class _Reader(io.FileIO):
    def __init__(self, growing: GrowingFile) -> None:
        super().__init__(growing.path)
        self._growing = growing

    def readinto(self, buffer: Any) -> int:
        while True:
            was_complete = self._growing.is_complete
            count = super().readinto(buffer)
            if self._growing.has_started_over:
                raise StartedOver
            if count or was_complete:
                return count or 0
            self._growing.wait_for_more()
