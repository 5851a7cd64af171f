"""The `requests` session for tarballs, requirements' URLs and registries.

Importing `requests` is slow, so code that runs on every hit must not import this module.
"""

from __future__ import annotations

import base64
import ipaddress
import netrc
import os
import re
import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress
from http.client import IncompleteRead
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from fatsqsh.core import report, tasks
from fatsqsh.core.context import mask
from fatsqsh.core.manifest import TarballValidators
from fatsqsh.core.units import MIB
from fatsqsh.core.version import __version__

# Reading a raw body raises urllib3's errors, and a malformed redirect raises a plain ValueError.
HTTP_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError, ValueError)
TRANSIENT_STATUSES = frozenset([408, 429, *range(500, 600)])
MOST_WAITS = 10
MOST_WAIT_SECONDS = 300

_LONGEST_TIMEOUT = 1e6  # a socket cannot be given an endless one
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine
    f"{sys.base_prefix}/ssl/cert.pem",  # conda
)


class Session(requests.Session):
    """Takes its proxies and certificates from `environ`. A server may be silent for `timeout`."""

    def __init__(self, environ: Mapping[str, str], timeout: float, wait_if_busy: bool) -> None:
        super().__init__()
        self.trust_env = False  # or `requests` would read the process's variables and ~/.netrc
        self.headers["User-Agent"] = f"fatsqsh/{__version__}"
        adapter = _Adapter(environ, timeout)
        if wait_if_busy:
            adapter.max_retries = _RetryAfter(
                connect=0, read=False, other=0, allowed_methods=None, raise_on_status=False
            )
        self.mount("http://", adapter)
        self.mount("https://", adapter)


class RemoteFile(Session):
    """A session for one URL. Only its origin gets `secret_headers`, which include the login."""

    def __init__(
        self,
        url: str,
        secret_headers: Mapping[str, str],
        environ: Mapping[str, str],
        timeout: float,
        wait_if_busy: bool = False,
    ) -> None:
        super().__init__(environ, timeout, wait_if_busy)
        self.headers["Accept-Encoding"] = "identity"
        self.auth = self._authorize
        # `requests` would count a login as part of the host's name, and so withhold cookies.
        self._url = re.sub(r"^(\w+://)[^/?#]*@", r"\1", url)
        self._secret_headers = secret_headers
        self._environ = environ
        self._origin = ""

    def open(self, headers: Mapping[str, str]) -> requests.Response:
        """The response after all redirects, whatever its status. Its body is still unread."""
        return self.get(self._url, headers=dict(headers), stream=True)

    def probe(self) -> TarballValidators | None:
        """The file's validators, or None for a login page. A refusal raises `HTTPError`."""
        with self.open({"Range": "bytes=0-0"}) as response:  # signed URLs refuse a HEAD
            if response.status_code not in (200, 206):
                raise requests.HTTPError(status_line(response.raw))
        if "html" in response.headers.get("Content-Type", ""):
            # Some servers label every file as HTML, so the first bytes decide.
            with self.open({"Range": "bytes=0-511"}) as start:
                if not _CONTROL_CHARACTER.search(start.raw.read(512)):
                    return None
        return validators_of(response)

    def rebuild_auth(self, request: Any, response: Any) -> None:
        """`requests` calls this at each redirect. By itself it would drop only Authorization."""
        for name in ("Authorization", *self._secret_headers):
            request.headers.pop(name, None)
        self._authorize(request)

    def _authorize(self, request: Any) -> Any:
        self._origin = self._origin or request.url  # as `requests` spells it, with an ASCII host
        login = login_in(request.url)
        if not login and urlsplit(request.url).hostname != urlsplit(self._origin).hostname:
            login = netrc_login(request.url, self._environ, or_default=False)
        request.headers.update(basic_auth(login))
        if not self.should_strip_auth(self._origin, request.url):  # type: ignore[no-untyped-call]
            request.headers.update(self._secret_headers)
        return request


class _Adapter(HTTPAdapter):
    def __init__(self, environ: Mapping[str, str], timeout: float) -> None:
        super().__init__()
        self._environ = environ
        self._timeout = min(timeout, _LONGEST_TIMEOUT)

    @tasks.lazy_property
    def _tls(self) -> ssl.SSLContext:
        """Loading certificates is slow, so it waits for the first connection that needs them."""
        return _tls_context(self._environ)

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> Any:
        options["timeout"] = self._timeout
        options["proxies"] = {"all": proxy_for(request.url or "", self._environ)}
        return super().send(request, *arguments, **options)

    def cert_verify(self, pool: Any, *_: Any) -> None:
        """Trust our certificates, where `requests` would trust those of certifi."""
        if pool.scheme == "https":
            pool.conn_kw["ssl_context"] = self._tls

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        if proxy.startswith("https:"):
            options["proxy_ssl_context"] = self._tls
        return super().proxy_manager_for(proxy, **options)


class _RetryAfter(urllib3.Retry):
    """Obeys Retry-After. It counts in place, so that the limits cover all of a session."""

    RETRY_AFTER_STATUS_CODES = TRANSIENT_STATUSES
    _waits: tuple[float, ...] = ()

    def increment(self, *arguments: Any, **options: Any) -> Self:
        if "response" not in options:  # the connection failed, which is the caller's to retry
            return super().increment(*arguments, **options)
        seconds = retry_after(options["response"])
        seconds_left = MOST_WAIT_SECONDS - sum(self._waits)
        if seconds is None or seconds > seconds_left or len(self._waits) == MOST_WAITS:
            # With `raise_on_status` off, urllib3 catches this and returns the response.
            raise urllib3.exceptions.MaxRetryError(options["_pool"], "")
        self._waits += (seconds,)
        return self

    def sleep(self, response: Any = None) -> None:
        report.note(f"{status_line(response)}, and the server asks to wait {self._waits[-1]:.0f}s")
        tasks.sleep(max(self._waits[-1], 0.5))


def retry_after(response: urllib3.BaseHTTPResponse) -> float | None:
    """The seconds that the server asks to wait. None without a valid Retry-After header."""
    with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().get_retry_after(response)
    return None


def status_line(response: urllib3.BaseHTTPResponse) -> str:
    return f"HTTP {response.status} {response.reason}"


def validators_of(response: requests.Response) -> TarballValidators:
    stated_size = response.headers.get("Content-Length", "")
    if response.status_code == 206:
        stated_size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return TarballValidators(
        etag=response.headers.get("ETag", "").removeprefix("W/")[:500] or None,
        modified=response.headers.get("Last-Modified", "")[:100] or None,
        size=int(stated_size) if re.fullmatch(r"[0-9]{1,18}", stated_size) else None,
    )


def read_chunk(response: requests.Response) -> bytes:
    """Reads raw bytes: some servers label a .tar.gz gzip-encoded, and decoding changes its hash."""
    tasks.checkpoint()
    return response.raw.read1(MIB, decode_content=False)


def root_cause(error: BaseException) -> BaseException:
    """The error of the socket or of TLS, which `requests` and urllib3 wrap several times."""
    for inner in (error.__cause__, *error.args):
        if isinstance(inner, Exception):
            return root_cause(inner)
    return error


def explain(error: Exception) -> str:
    """Describes one of HTTP_ERRORS. The libraries' messages quote URLs, which may hold secrets."""
    cause = root_cause(error)
    if isinstance(error, requests.exceptions.InvalidSchema):
        return "a redirect or the proxy is something other than an http(s):// URL"
    if isinstance(error, ValueError):
        return "the URL, a redirect, a header or the proxy is malformed"
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"{cause}; check the URL, the proxy and SSL_CERT_FILE"
    if isinstance(cause, IncompleteRead):
        return "the answer was cut short"
    if isinstance(cause, OSError):
        return mask(str(cause) or type(cause).__name__)
    return f"a broken answer ({type(cause).__name__})"


def _tls_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """A bundle that a variable names replaces the system's. SSL_CERT_DIR adds to either."""
    named = [environ.get(name, "") for name in _BUNDLE_VARIABLES]
    bundles = [*filter(os.path.exists, named)] or [*filter(os.path.exists, _SYSTEM_BUNDLES)]
    directories = filter(os.path.exists, environ.get("SSL_CERT_DIR", "").split(":"))
    paths = {os.path.realpath(path) for path in (*bundles, *directories)}
    # From Python 3.13 on, `create_default_context` refuses the certificates of many private CAs.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not paths:
        context.load_default_certs()
        paths = {requests.utils.DEFAULT_CA_BUNDLE_PATH}
    for path in paths:
        try:
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            problem = f"cannot read the certificates in {path}: {error}"
            raise requests.RequestException(problem) from None
    return context


def basic_auth(login: str) -> dict[str, str]:
    """The header for `user:password` in UTF-8, as curl sends it. `requests` would use Latin-1."""
    if not login:
        return {}
    return {"Authorization": "Basic " + base64.b64encode(os.fsencode(login)).decode()}


def login_in(url: str) -> str:
    parts = urlsplit(url)
    if not parts.username and not parts.password:
        return ""
    return f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"


def netrc_login(url: str, environ: Mapping[str, str], or_default: bool = True) -> str:
    """`user:password` from the netrc file that curl would read, or an empty string."""
    home = environ.get("HOME") or os.path.expanduser("~")
    path = os.path.expanduser(environ.get("NETRC") or f"{home}/.netrc")
    with suppress(OSError, netrc.NetrcParseError, UnicodeError):
        entries = netrc.netrc(path).hosts
        entry = entries.get(urlsplit(url).hostname or "")
        if not entry and or_default:
            entry = entries.get("default")
        if entry:
            user, account, password = entry
            return f"{user or account}:{password or ''}"
    return ""


def proxy_for(url: str, environ: Mapping[str, str]) -> str:
    """The proxy for `url`, or "". `requests` would read and write `os.environ` to find it."""

    def variable(name: str) -> str:
        return environ.get(name) or environ.get(name.upper()) or ""

    parts = urlsplit(url)
    for no_proxy_entry in re.findall(r"[^,\s]+", variable("no_proxy").lower()):
        if _covers(no_proxy_entry, parts.hostname or "", parts.port):
            return ""
    proxy = variable(f"{parts.scheme}_proxy") or variable("all_proxy")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy


def _covers(no_proxy_entry: str, host: str, port: int | None) -> bool:
    """An entry of no_proxy is `*`, a network, or a domain that may have a port."""
    if no_proxy_entry == "*":
        return True
    with suppress(ValueError):
        network = ipaddress.ip_network(no_proxy_entry.strip("[]"), strict=False)
        return ipaddress.ip_address(host) in network
    domain = "." + no_proxy_entry.lstrip("*.")
    return f".{host}".endswith(domain) or f".{host}:{port}".endswith(domain)
