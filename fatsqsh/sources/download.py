"""Downloads a tarball, resuming where it can, and asks whether it has changed."""

from __future__ import annotations

import hashlib
import ssl
from typing import BinaryIO

import requests
from msgspec.structs import replace

from fatsqsh.core import context, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.context import hide, hide_passwords
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import TarballValidators
from fatsqsh.core.passed_variables import PROXIES
from fatsqsh.core.references import Url, origin_headers
from fatsqsh.sources import http

_RETRY_PAUSES = (0.5, 1, 2, 4)
_MIN_PROGRESS_BYTES = 1 << 16  # a try that adds this many bytes resets the count of failures
_ADVICE = {
    401: "put the credentials in ~/.netrc, in the URL or in FATSQSH_TARBALL_HEADER",
    403: "check the credentials, and that a signed URL has not expired",
    404: "check the URL, and that the upload has finished",
    407: "check the proxy and its login",
}


def probe_url(url: Url, timeout: float) -> TarballValidators | None:
    """The URL's validators now. They are empty if the server refuses, and None if it is silent."""
    try:
        with _remote(url, timeout, wait_if_busy=False) as remote:
            validators = remote.probe()
    except requests.HTTPError as status:
        report.note(f"the server answers {status} for {url}; going by what was last seen")
        return TarballValidators()
    except http.HTTP_ERRORS:
        return None
    return validators and replace(validators, location=url.location)


def download_url(url: Url, timeout: float, file: BinaryIO | None) -> TarballValidators:
    """Download the URL into `file`. Without a file, only compute the checksum."""
    return download_from(_remote(url, timeout, wait_if_busy=True), url, file)


def download_from(remote: http.RemoteFile, url: Url, file: BinaryIO | None) -> TarballValidators:
    try:
        with remote:
            return replace(_Download(remote, file).run(), location=url.location)
    except http.HTTP_ERRORS as error:
        raise Failure(Cause.DOWNLOAD, f"cannot download {url}: {http.explain(error)}") from None


def _remote(url: Url, timeout: float, wait_if_busy: bool) -> http.RemoteFile:
    environ = context.environ()
    for name in PROXIES:
        hide_passwords(environ.get(name, ""))
    netrc_login = http.netrc_login(url.address, environ)
    hide(netrc_login.partition(":")[2])
    headers = http.basic_auth(http.login_in(url.address) or netrc_login) | origin_headers(environ)
    return http.RemoteFile(url.address, headers, environ, timeout, wait_if_busy)


class _Download:
    """Counts its own tries, because `urllib3.Retry` never sees a body that breaks off."""

    def __init__(self, remote: http.RemoteFile, file: BinaryIO | None) -> None:
        self._remote = remote
        self._file = file
        self._validators = TarballValidators()
        self._digest = hashlib.sha256()
        self._size = 0
        self._if_range = ""  # the ETag or date with which the server checks a resume

    def run(self) -> TarballValidators:
        failures = 0
        furthest = 0
        while problem := self._try():
            if self._if_range and self._size >= furthest + _MIN_PROGRESS_BYTES:
                furthest = self._size
                failures = 0
                report.note(f"download: {problem}; resuming")
            elif failures < len(_RETRY_PAUSES):
                report.note(f"download: {problem}; trying again")
                tasks.sleep(_RETRY_PAUSES[failures])
                failures += 1
            else:
                advice = "check the server and the network"
                raise ConnectionError(f"{problem}, after {failures + 1} tries; {advice}")
        return replace(self._validators, sha256=self._digest.hexdigest())

    def _try(self) -> str:
        """Returns a problem that another try may solve, or "" once the file is complete."""
        headers = {}
        if self._if_range:
            headers = {"Range": f"bytes={self._size}-", "If-Range": self._if_range}
        try:
            with self._remote.open(headers) as response:
                self._receive(response)
        except http.HTTP_ERRORS as error:
            if _is_permanent(error):
                raise
            return http.explain(error)
        return ""

    def _receive(self, response: requests.Response) -> None:
        if response.status_code == 200:
            self._start_over(response)
        elif response.status_code in (206, 416):
            self._require_valid_resume(response)
        else:
            raise _status_error(response)
        while data := http.read_chunk(response):
            if self._file:
                self._file.write(data)
            self._digest.update(data)
            self._size += len(data)
            report.progress("download", self._size, self._validators.size)
        if self._validators.size not in (None, self._size):
            raise ConnectionError(f"cut short at {self._size} of {self._validators.size} bytes")

    def _start_over(self, response: requests.Response) -> None:
        if self._file:
            self._file.seek(0)
            self._file.truncate()
        self._digest = hashlib.sha256()
        self._size = 0
        self._validators = http.validators_of(response)
        self._if_range = response.headers.get("ETag", "")
        if not self._if_range or self._if_range.startswith("W/"):
            self._if_range = response.headers.get("Last-Modified", "")

    def _require_valid_resume(self, response: requests.Response) -> None:
        is_in_place = response.headers.get("Content-Range", "").startswith(f"bytes {self._size}-")
        validators = http.validators_of(response)
        if self._validators.size is None:  # a chunked response states no size
            self._validators = replace(self._validators, size=validators.size)
        if not is_in_place or validators != self._validators:
            self._if_range = ""
            raise ConnectionError("the server did not resume the same file")


def _status_error(response: requests.Response) -> OSError:
    status = http.status_line(response.raw)
    if response.status_code not in http.TRANSIENT_STATUSES:
        return requests.HTTPError(f"{status}; {_ADVICE.get(response.status_code, 'check the URL')}")
    seconds = http.retry_after(response.raw)
    if seconds is None:
        return ConnectionError(status)
    return requests.HTTPError(
        f"{status}, and the server asks to wait {seconds:.0f}s; the limit is {http.MOST_WAITS} "
        f"waits and {http.MOST_WAIT_SECONDS}s in all, so try again later"
    )


def _is_permanent(error: Exception) -> bool:
    """Whether another try would fail in the same way."""
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        cause = http.root_cause(error)
        # http.client gives the status of a proxy's refusal only in its message.
        is_refused_by_proxy = str(cause).startswith("Tunnel connection failed: 4")
        return is_refused_by_proxy or isinstance(cause, ssl.SSLCertVerificationError)
    return isinstance(error, requests.RequestException | ValueError)
