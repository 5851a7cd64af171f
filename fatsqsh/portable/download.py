"""Downloads a file with retries, resuming where possible. Builds and fallbacks both use it."""

from __future__ import annotations

import hashlib
import re
import ssl
import time
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse, InvalidURL
from pathlib import Path
from typing import BinaryIO

from fatsqsh.portable.http import RemoteFile, Unreachable, Version, version_of

_RETRY_PAUSES = (0.5, 1, 2, 4)
_MIN_PROGRESS_BYTES = 1 << 16  # an attempt that adds this many bytes resets the failure count
_ADVICE = {
    401: "put the credentials in ~/.netrc, in the URL or in FATSQSH_TARBALL_HEADER",
    403: "check the credentials, and that a signed URL has not expired",
    404: "check the URL, and that the upload has finished",
    407: "check the proxy and its login",
}

_MOST_SECONDS = 300
_MOST_WAITS = 10
PATIENCE_LIMIT = f"the limit is {_MOST_WAITS} waits and {_MOST_SECONDS}s in all"


class Observer:
    """Reports a transfer's progress. A fallback uses this class; the host overrides it."""

    def advanced(self, done: int, total: int | None) -> None:
        pass

    def pause(self, seconds: float, why: str) -> None:
        print(f"fatsqsh: download: {why}", flush=True)
        time.sleep(seconds)


class _Busy(Exception):
    """The server answered with a Retry-After header."""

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
        self._if_range = ""  # the ETag or date with which the server checks a resume
        self._patience = Patience()

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def save(self, path: Path) -> None:
        with open(path, "wb") as file:
            self.run(file)

    def run(self, file: BinaryIO | None) -> None:
        """Download into `file`, or only compute the checksum if it is None. Raises Unreachable."""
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
            if self._if_range and self._size >= furthest + _MIN_PROGRESS_BYTES:
                furthest = self._size
                failures = 0
                self._observer.pause(0, f"{problem}; resuming")
                continue
            if failures == len(_RETRY_PAUSES):
                advice = "check the server and the network"
                raise Unreachable(f"{problem}, after {failures + 1} tries; {advice}")
            self._observer.pause(_RETRY_PAUSES[failures], f"{problem}; trying again")
            failures += 1

    def _wait_for(self, busy: _Busy) -> None:
        asked = f"{busy}, and the server asks to wait {busy.seconds:.0f}s"
        if not self._patience.allows(busy.seconds):
            raise Unreachable(f"{asked}; {PATIENCE_LIMIT}, so try again later")
        self._observer.pause(max(busy.seconds, _RETRY_PAUSES[0]), f"{asked}; trying again")

    def _attempt(self, file: BinaryIO | None) -> None:
        """Raises ConnectionError if a retry may help. A full disk raises a different OSError."""
        with self._open() as response:
            _require_content(response)
            if response.status == 200:
                self._start_over(response, file)
            else:
                self._require_valid_resume(response)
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
            raise _transient_error(error) from None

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

    def _require_valid_resume(self, response: HTTPResponse) -> None:
        is_in_place = response.headers.get("Content-Range", "").startswith(f"bytes {self._size}-")
        version = version_of(response)
        if self.version.size is None:  # a chunked response states no size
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
    seconds = retry_after(headers.get("Retry-After", ""), headers.get("Date", ""))
    if seconds is None:
        raise ConnectionError(status)
    raise _Busy(status, seconds)


def _read(response: HTTPResponse) -> bytes:
    """Reads raw bytes: some servers label a .tar.gz gzip-encoded, and decoding changes its hash."""
    try:
        return response.read1(1 << 20)
    except (OSError, HTTPException, ValueError) as error:
        raise _transient_error(error) from None


def _transient_error(error: Exception) -> ConnectionError:
    if isinstance(error, OSError):
        return ConnectionError(str(error) or type(error).__name__)
    return ConnectionError(f"a broken answer ({type(error).__name__})")


def retry_after(header: str, server_date: str) -> float | None:
    """The seconds that a Retry-After header asks for. It holds a number or a date."""
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", header.strip()):
        return float(header)
    until = _time_of(header)
    if until is None:
        return None
    now = _time_of(server_date) or time.time()
    return max(until - now, 0)


def _time_of(date: str) -> float | None:
    try:
        fields = parsedate_tz(date)
        if fields:
            return mktime_tz(fields)
    except (ValueError, OverflowError, IndexError):
        pass
    return None


class Patience:
    """Limits the total wait on Retry-After headers, for one download or one import."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._waits = 0

    def allows(self, seconds: float) -> bool:
        """Whether one more wait is within the limit. If so, it is counted."""
        if self._waits >= _MOST_WAITS or self._seconds + seconds > _MOST_SECONDS:
            return False
        self._seconds += seconds
        self._waits += 1
        return True
