"""The host's use of the downloader, which lies in guest/ because the fallback shares it."""

from __future__ import annotations

from http.client import HTTPException
from typing import BinaryIO
from urllib.parse import urlsplit

from fatsqsh.guest.errors import Cause
from fatsqsh.guest.in_job.download import origin_headers
from fatsqsh.guest.network.access import netrc_login, trusted_certificates
from fatsqsh.guest.network.connection import Unreachable
from fatsqsh.guest.network.remote import RemoteFile, Version
from fatsqsh.guest.network.transfer import Observer, Transfer
from fatsqsh.guest.variables import PROXIES
from fatsqsh.model.manifest import TarballValidators
from fatsqsh.model.references import Url
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.masking import hide, hide_passwords
from fatsqsh.support.version import __version__


class _Reporter(Observer):
    def advanced(self, done: int, total: int | None) -> None:
        tasks.checkpoint()
        report.progress("download", done, total)

    def pause(self, seconds: float, why: str) -> None:
        report.note(f"download: {why}")
        tasks.sleep(seconds)


def probe(url: Url, timeout: float) -> TarballValidators | None:
    """The URL's validators now, if the server gives an answer."""
    try:
        version = _remote(url, timeout).probe()
    except (Unreachable, OSError, HTTPException, ValueError):
        return None
    if version is None:
        return None
    return _validators(url, version)


def download(url: Url, timeout: float, file: BinaryIO | None) -> TarballValidators:
    """Without a file, it only takes the checksum."""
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
