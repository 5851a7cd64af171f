"""HTTP requests with the standard library alone, through redirects, proxies and TLS."""

from __future__ import annotations

import base64
import io
import os
import re
import socket
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from http.cookiejar import CookieJar
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import Request

from fatsqsh.portable.http_settings import netrc_login, proxy_for

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 30
_LONGEST_TIMEOUT = 1e6  # a socket cannot be given an endless one
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_UNESCAPED = "%/:?&=+,;@!$'()*[]~"

T = TypeVar("T")

_PORTS = {"http": 80, "https": 443}


class Version(NamedTuple):
    """What a server reports about a file's current content. A field is None if not reported."""

    etag: str | None = None
    modified: str | None = None
    size: int | None = None


def version_of(response: HTTPResponse) -> Version:
    stated_size = response.headers.get("Content-Length", "")
    if response.status == 206:
        stated_size = response.headers.get("Content-Range", "").rpartition("/")[2]
    size = None
    if re.fullmatch(r"[0-9]{1,18}", stated_size):
        size = int(stated_size)
    etag = re.sub("^W/", "", response.headers.get("ETag", ""))
    modified = response.headers.get("Last-Modified", "")
    return Version(etag[:500] or None, modified[:100] or None, size)


@dataclass(repr=False)
class RemoteFile:
    address: str
    environ: Mapping[str, str]  # names the proxies and the netrc file
    certificates: Sequence[str]
    timeout: float  # seconds that the server may stay silent
    login: str = ""  # `user:password`. Overrides netrc; a login in the address overrides both
    origin_headers: Mapping[str, str] = field(default_factory=dict)  # secret, like the login
    agent: str = "fatsqsh"

    def probe(self) -> Version | None:
        """The file's current version. Signed URLs refuse HEAD, so this requests one byte."""
        with self.open({"Range": "bytes=0-0"}) as response:
            if response.status not in (200, 206):
                return None
            if "html" in response.headers.get("Content-Type", "") and self._is_text():
                return None  # a portal's page, where the file should be
            return version_of(response)

    def _is_text(self) -> bool:
        """Looks at the first bytes, since some servers label every file as HTML."""
        with self.open({"Range": "bytes=0-511"}) as response:
            return not _CONTROL_CHARACTER.search(response.read(512))

    def open(self, headers: Mapping[str, str]) -> HTTPResponse:
        """Follow redirects and return the final response, whatever its status."""
        cookies = CookieJar()
        address = os.fsencode(self.address)
        for _ in range(_MOST_REDIRECTS):
            given = urlsplit(address.decode("utf-8", "surrogateescape"))
            url = _for_the_wire(given)
            request = Request(url.geturl())
            cookies.add_cookie_header(request)
            sent = {"User-Agent": self.agent, "Accept": "*/*", **headers}
            sent.update(request.header_items())
            sent.update(self._secret_headers(given))

            proxy = proxy_for(url.geturl(), self.environ)
            timeout = min(self.timeout, _LONGEST_TIMEOUT)
            response = send_get(url, sent, proxy, lambda: self._tls, timeout)
            location = response.headers.get("Location")
            if response.status not in _REDIRECTS or not location:
                return response
            cookies.extract_cookies(response, request)
            response.close()
            # http.client decoded the header as Latin-1; encoding it restores the original bytes.
            address = urljoin(url.geturl(), location.strip()).encode("latin-1")
        raise Unreachable(f"more than {_MOST_REDIRECTS} redirects; check the URL")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return tls_context(self.certificates)

    def _secret_headers(self, url: SplitResult) -> dict[str, str]:
        origin = urlsplit(self.address)
        host = url.hostname or ""
        is_at_origin = _is_same_origin(origin, url)
        login = login_in(url)
        if not login and is_at_origin:
            login = login_in(origin) or self.login or netrc_login(host, self.environ)
        if not login and host != origin.hostname:
            login = netrc_login(host, self.environ, or_default=False)

        headers = {}
        if login:
            headers["Authorization"] = basic(login)
        if is_at_origin:
            for name, value in self.origin_headers.items():
                headers[name.title()] = value
        return headers


def _is_same_origin(origin: SplitResult, url: SplitResult) -> bool:
    """The same scheme, host and port, or the usual step from HTTP up to HTTPS."""
    if url.hostname != origin.hostname:
        return False
    before = (origin.scheme, port_of(origin))
    after = (url.scheme, port_of(url))
    return before == after or (before, after) == (("http", 80), ("https", 443))


def _for_the_wire(url: SplitResult) -> SplitResult:
    """The URL in ASCII, without its login and fragment."""
    if url.scheme not in ("http", "https") or not url.hostname:
        raise Unreachable("a redirect leads to something other than an http(s):// URL")
    return url._replace(
        netloc=url.netloc.rpartition("@")[2].encode("idna").decode(),
        path=_escape(url.path),
        query=_escape(url.query),
        fragment="",
    )


def _escape(text: str) -> str:
    text = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text)
    return quote(text, safe=_UNESCAPED, errors="surrogateescape")


class Unreachable(Exception):
    """Trying again would not help. The message quotes no URL, since one may hold a secret."""


def tls_context(certificates: Sequence[str]) -> ssl.SSLContext:
    # `create_default_context` is stricter from Python 3.13 on, so host and image would disagree.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not certificates:
        context.load_default_certs()
    for path in certificates:
        try:
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            raise Unreachable(f"cannot read the certificates in {path}: {error}") from None
    return context


def login_in(url: SplitResult) -> str:
    if not url.username and not url.password:
        return ""
    return f"{unquote(url.username or '')}:{unquote(url.password or '')}"


def basic(login: str) -> str:
    return "Basic " + base64.b64encode(os.fsencode(login)).decode()


def port_of(url: SplitResult) -> int:
    return url.port or _PORTS[url.scheme]


def send_get(
    url: SplitResult,
    headers: Mapping[str, str],
    proxy: str,
    tls: Callable[[], ssl.SSLContext],
    timeout: float,
) -> HTTPResponse:
    """`url` holds no login. Closing the response closes the connection."""
    headers = {**headers, "Connection": "close"}
    target = url.path or "/"
    if url.query:
        target += f"?{url.query}"

    if not proxy:
        connection = _connect(url, tls, timeout)
    elif url.scheme == "https":
        connection = _tunnel(url, _parse_proxy(proxy), tls(), timeout)
    else:
        connection = _connect(_parse_proxy(proxy), tls, timeout)
        headers.update(_proxy_headers(_parse_proxy(proxy)))
        target = url.geturl()
    try:
        connection.request("GET", target, headers=headers)
        # Unlike with `getresponse`, the response always owns the socket, whatever its headers say.
        response = HTTPResponse(connection.sock, method="GET")
        response.begin()
        return response
    finally:
        connection.close()


def _parse_proxy(proxy: str) -> SplitResult:
    parts = urlsplit(proxy)
    if parts.scheme not in _PORTS or not parts.hostname:
        raise Unreachable("the proxy must be an http:// or https:// URL")
    return parts


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    login = login_in(proxy)
    if not login:
        return {}
    return {"Proxy-Authorization": basic(login)}


def _connect(url: SplitResult, tls: Callable[[], ssl.SSLContext], timeout: float) -> HTTPConnection:
    host = url.hostname or ""
    if url.scheme == "https":
        return HTTPSConnection(host, port_of(url), timeout=timeout, context=tls())
    return HTTPConnection(host, port_of(url), timeout=timeout)


def _tunnel(
    url: SplitResult, proxy: SplitResult, context: ssl.SSLContext, timeout: float
) -> HTTPConnection:
    """A connection to `url` tunnelled through the proxy, which may itself use TLS."""
    host = url.hostname or ""
    authority = url.netloc
    if not url.port:
        authority += ":443"
    outer = _connect(proxy, lambda: context, timeout)
    outer.request("CONNECT", authority, headers={"Host": authority, **_proxy_headers(proxy)})
    with HTTPResponse(outer.sock, method="CONNECT") as answer:
        answer.begin()
    if answer.status != 200:
        outer.close()
        problem = f"the proxy answers HTTP {answer.status} {answer.reason}"
        if answer.status < 500:
            raise Unreachable(f"{problem}; check the proxy and its login")
        raise ConnectionError(problem)

    inner = HTTPSConnection(host, port_of(url), timeout=timeout, context=context)
    if proxy.scheme == "https":
        inner.sock = _NestedTls(outer.sock, context, host)
    else:
        inner.sock = context.wrap_socket(outer.sock, server_hostname=host)
    return inner


class _NestedTls:
    """A minimal socket for TLS inside TLS, since `ssl` cannot wrap an encrypted socket."""

    def __init__(self, outer: socket.socket, context: ssl.SSLContext, host: str) -> None:
        self._outer = outer
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._complete(self._tls.do_handshake)

    def sendall(self, data: bytes) -> None:
        self._complete(lambda: self._tls.write(data))

    def recv_into(self, buffer: Any) -> int:
        data = self._complete(lambda: self._tls.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_NestedReader(self, self._outer.makefile("rb")))

    def close(self) -> None:
        self._outer.close()

    def _complete(self, operation: Callable[[], T]) -> T:
        """Carry bytes to and from the proxy until `operation` has all that it needs."""
        while True:
            try:
                result = operation()
                self._flush()
                return result
            except ssl.SSLWantReadError:
                self._flush()
                data = self._outer.recv(1 << 16)
                if data:
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._outer.sendall(self._outgoing.read())


class _NestedReader(io.RawIOBase):
    def __init__(self, tls: _NestedTls, outer_file: io.IOBase) -> None:
        self._tls = tls
        self._outer_file = outer_file  # a closed socket stays usable while it has an open file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._tls.recv_into(buffer)

    def close(self) -> None:
        self._outer_file.close()
        super().close()
