"""Downloads a tarball, and asks whether it has changed."""

from __future__ import annotations

import hashlib
import re
import ssl
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import requests
import urllib3

from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import TarballValidators
from fatsqsh.model.references import Url
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.masking import hide, hide_passwords, mask
from fatsqsh.support.version import __version__

PAUSES = (0.5, 1, 2, 4)
NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)

_ADVICE = {
    401: "put the credentials in ~/.netrc or in the URL",
    403: "check the credentials, and that a signed URL has not expired",
    404: "check the URL, and that the upload has finished",
}


def new_session() -> requests.Session:
    """It uses proxies and .netrc, and drops credentials on a redirect to another host."""
    session = requests.Session()
    session.headers["User-Agent"] = f"fatsqsh/{__version__}"
    if not (context.environ().get("REQUESTS_CA_BUNDLE") or context.environ().get("CURL_CA_BUNDLE")):
        # requests would trust only certifi's list, and a site's own CA is in the system's.
        session.verify = (
            ssl.get_default_verify_paths().cafile or context.environ().get("SSL_CERT_DIR") or True
        )
    for proxy in requests.utils.getproxies().values():  # type: ignore[attr-defined]
        hide_passwords(proxy)
    return session


def explain(error: Exception) -> str:
    """The innermost cause, which is the readable one."""
    while inner := error.__cause__ or error.__context__:
        if not isinstance(inner, Exception):
            break
        error = inner
    return mask(str(error) or type(error).__name__)


def probe(url: Url, timeout: float) -> TarballValidators:
    """The URL's validators now, or nothing. Signed URLs refuse HEAD, so this asks for one byte."""
    try:
        with (
            new_session() as session,
            _get(session, url, timeout, {"Range": "bytes=0-0"}) as response,
        ):
            is_page = "html" in response.headers.get("Content-Type", "")
            return (
                _validators(url, response) if response.ok and not is_page else TarballValidators()
            )
    except (*NETWORK_ERRORS, OSError, ValueError):
        return TarballValidators()


class Download:
    """Streams to disk, and goes on from where it was if the server can say that the file is still the same."""

    def __init__(self, url: Url, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.validators = TarballValidators()
        self.digest = hashlib.sha256()
        self._if_range = ""

    def to(self, path: Path) -> None:
        failures = 0
        with new_session() as session, open(path, "wb") as file:
            while True:
                before = file.tell()
                try:
                    return self._attempt(session, file)
                except (
                    requests.exceptions.SSLError,
                    requests.TooManyRedirects,
                    ValueError,
                ) as error:
                    raise self._failure(
                        f"{explain(error)}; check the URL, the proxy and SSL_CERT_FILE"
                    ) from None
                except NETWORK_ERRORS as error:
                    problem = explain(error)
                # A try that added a good deal is not held against the server.
                failures = (
                    0 if self._if_range and file.tell() > before + (1 << 20) else failures + 1
                )
                if failures > len(PAUSES):
                    raise self._failure(
                        f"{problem}, after {failures} tries; check the server and the network"
                    )
                report.note(f"download: {problem}; trying again")
                tasks.sleep(PAUSES[max(failures - 1, 0)])

    def _attempt(self, session: requests.Session, file: BinaryIO) -> None:
        resume = (
            {"Range": f"bytes={file.tell()}-", "If-Range": self._if_range} if self._if_range else {}
        )
        with _get(session, self.url, self.timeout, resume) as response:
            tasks.checkpoint()
            status = f"HTTP {response.status_code} {response.reason}"
            if response.status_code in (408, 429) or response.status_code >= 500:
                raise requests.HTTPError(status)
            if response.status_code in (206, 416):
                in_place = response.headers.get("Content-Range", "").startswith(
                    f"bytes {file.tell()}-"
                )
                if not in_place or _validators(self.url, response) != self.validators:
                    self._if_range = ""
                    raise requests.HTTPError("the server did not resume the same file")
            elif response.status_code == 200:
                self._start_over(response, file)
            else:
                raise self._failure(
                    f"{status}; {_ADVICE.get(response.status_code, 'check the URL')}"
                )
            size = self.validators.size
            # Undecoded: some servers label a .tar.gz as gzip-encoded, and the checksum is of the file.
            while data := response.raw.read1(1 << 20, decode_content=False):
                tasks.checkpoint()
                file.write(data)
                self.digest.update(data)
                report.progress("download", file.tell(), size)
            if size is not None and file.tell() != size:
                raise requests.ConnectionError(f"cut short at {file.tell()} of {size} bytes")

    def _start_over(self, response: requests.Response, file: BinaryIO) -> None:
        file.seek(0)
        file.truncate()
        self.digest, self.validators = hashlib.sha256(), _validators(self.url, response)
        etag = response.headers.get("ETag", "")
        self._if_range = (
            etag
            if etag and not etag.startswith("W/")
            else response.headers.get("Last-Modified", "")
        )

    def _failure(self, problem: str) -> Failure:
        return Failure(Cause.DOWNLOAD, f"cannot download {self.url}: {problem}")


def _get(
    session: requests.Session, url: Url, timeout: float, headers: dict[str, str]
) -> requests.Response:
    auth = None
    if urlsplit(url.secret).username:  # requests would prefer .netrc to the URL's own login
        auth = requests.utils.get_auth_from_url(url.secret)
    elif login := requests.utils.get_netrc_auth(url.secret):
        hide(login[1])
    headers = {"Accept-Encoding": "identity", **headers}
    return session.get(url.secret, headers=headers, auth=auth, stream=True, timeout=timeout)


def _validators(url: Url, response: requests.Response) -> TarballValidators:
    size = response.headers.get(
        "Content-Range" if response.status_code == 206 else "Content-Length", ""
    )
    digits = re.fullmatch(r"(?:.*/)?([0-9]{1,18})", size)
    return TarballValidators(
        location=url.location,
        etag=response.headers.get("ETag", "").removeprefix("W/")[:500] or None,
        modified=response.headers.get("Last-Modified", "")[:100] or None,
        size=int(digits[1]) if digits else None,
    )
