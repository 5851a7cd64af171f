"""Downloads a file, for a build and a fallback alike: tries again, and resumes where it can."""

from __future__ import annotations

import hashlib
import ssl
import time
from http.client import HTTPException, HTTPResponse, InvalidURL
from pathlib import Path
from typing import BinaryIO

from fatsqsh.guest.network import patience
from fatsqsh.guest.network.connection import Unreachable
from fatsqsh.guest.network.remote import RemoteFile, Version, version_of

_PAUSES = (0.5, 1, 2, 4)
_HEADWAY = 1 << 16  # a try that adds this many bytes is not held against the server
_ADVICE = {
    401: "put the credentials in ~/.netrc, in the URL or in FATSQSH_TARBALL_HEADER",
    403: "check the credentials, and that a signed URL has not expired",
    404: "check the URL, and that the upload has finished",
    407: "check the proxy and its login",
}


class Observer:
    """Follows a transfer. This one suits a fallback; the host has its own."""

    def advanced(self, done: int, total: int | None) -> None:
        pass

    def pause(self, seconds: float, why: str) -> None:
        print(f"fatsqsh: download: {why}", flush=True)
        time.sleep(seconds)


class _Busy(Exception):
    """The server has said when to come back."""

    def __init__(self, status: str, seconds: float) -> None:
        super().__init__(status)
        self.seconds = seconds


class Transfer:
    def __init__(self, remote: RemoteFile, observer: Observer) -> None:
        self.version = Version()
        self._remote = remote
        self._observer = observer
        self._digest = hashlib.sha256()
        self._size = 0
        self._if_range = ""  # what lets the server vouch that the file is still the same
        self._patience = patience.Patience()

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def save(self, path: Path) -> None:
        with open(path, "wb") as file:
            self.run(file)

    def run(self, file: BinaryIO | None) -> None:
        """Without a file, it only takes the checksum. Raises Unreachable."""
        failures = 0
        furthest = 0
        while True:
            try:
                self._attempt(file)
                return
            except _Busy as busy:
                self._wait_for(busy)
                continue
            except ConnectionError as error:
                problem = str(error)
            if self._if_range and self._size >= furthest + _HEADWAY:
                furthest = self._size
                failures = 0
                self._observer.pause(0, f"{problem}; resuming")
                continue
            if failures == len(_PAUSES):
                advice = "check the server and the network"
                raise Unreachable(f"{problem}, after {failures + 1} tries; {advice}")
            self._observer.pause(_PAUSES[failures], f"{problem}; trying again")
            failures += 1

    def _wait_for(self, busy: _Busy) -> None:
        asked = f"{busy}, and the server asks to wait {busy.seconds:.0f}s"
        if not self._patience.allows(busy.seconds):
            raise Unreachable(f"{asked}; {patience.LIMIT}, so try again later")
        self._observer.pause(max(busy.seconds, _PAUSES[0]), f"{asked}; trying again")

    def _attempt(self, file: BinaryIO | None) -> None:
        """Raises ConnectionError for what may pass. A full disk is an OSError of another kind."""
        with self._open() as response:
            _require_content(response)
            if response.status == 200:
                self._start_over(response, file)
            else:
                self._require_the_rest(response)
            while data := _read(response):
                if file:
                    file.write(data)
                self._digest.update(data)
                self._size += len(data)
                self._observer.advanced(self._size, self.version.size)
        if self.version.size not in (None, self._size):
            raise ConnectionError(f"cut short at {self._size} of {self.version.size} bytes")

    def _open(self) -> HTTPResponse:
        headers = {}
        if self._if_range:
            headers = {"Range": f"bytes={self._size}-", "If-Range": self._if_range}
        try:
            return self._remote.open(headers)
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"{error}; check the URL, the proxy and SSL_CERT_FILE") from None
        except (ValueError, InvalidURL):  # their messages quote the URL
            raise Unreachable("the URL, a redirect, a header or the proxy is malformed") from None
        except (OSError, HTTPException) as error:
            raise _passing(error) from None

    def _start_over(self, response: HTTPResponse, file: BinaryIO | None) -> None:
        if file:
            file.seek(0)
            file.truncate()
        self._digest = hashlib.sha256()
        self._size = 0
        self.version = version_of(response)
        self._if_range = response.headers.get("ETag", "")
        if not self._if_range or self._if_range.startswith("W/"):
            self._if_range = response.headers.get("Last-Modified", "")

    def _require_the_rest(self, response: HTTPResponse) -> None:
        is_in_place = response.headers.get("Content-Range", "").startswith(f"bytes {self._size}-")
        version = version_of(response)
        if self.version.size is None:  # an answer in chunks does not state it
            self.version = self.version._replace(size=version.size)
        if not is_in_place or version != self.version:
            self._if_range = ""
            raise ConnectionError("the server did not resume the same file")


def _require_content(response: HTTPResponse) -> None:
    if response.status in (200, 206, 416):
        return
    status = f"HTTP {response.status} {response.reason}"
    if response.status < 500 and response.status not in (408, 429):
        raise Unreachable(f"{status}; {_ADVICE.get(response.status, 'check the URL')}")
    headers = response.headers
    seconds = patience.retry_after(headers.get("Retry-After", ""), headers.get("Date", ""))
    if seconds is None:
        raise ConnectionError(status)
    raise _Busy(status, seconds)


def _read(response: HTTPResponse) -> bytes:
    """Undecoded: some servers label a .tar.gz as gzip-encoded, and the checksum is the file's."""
    try:
        return response.read1(1 << 20)
    except (OSError, HTTPException, ValueError) as error:
        raise _passing(error) from None


def _passing(error: Exception) -> ConnectionError:
    if isinstance(error, OSError):
        return ConnectionError(str(error) or type(error).__name__)
    return ConnectionError(f"a broken answer ({type(error).__name__})")
