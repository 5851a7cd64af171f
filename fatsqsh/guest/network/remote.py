"""A file on a web server: follows its redirects, and keeps its secrets on their origin."""

from __future__ import annotations

import os
import re
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPResponse
from http.cookiejar import CookieJar
from typing import Mapping, NamedTuple, Sequence
from urllib.parse import SplitResult, quote, urljoin, urlsplit
from urllib.request import Request

from fatsqsh.guest.network import connection
from fatsqsh.guest.network.access import netrc_login, proxy_for
from fatsqsh.guest.network.connection import Unreachable, basic, login_in, port_of

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 30
_LONGEST_TIMEOUT = 1e6  # a socket cannot be given an endless one
_UNESCAPED = "%/:?&=+,;@!$'()*[]~"


class Version(NamedTuple):
    """What a server says of a file's present content. None is not known."""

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
    timeout: float  # the longest silence of the server
    login: str = ""  # `user:password`. The address's own comes before it, and netrc's after
    origin_headers: Mapping[str, str] = field(default_factory=dict)  # secret, like the login
    agent: str = "fatsqsh"

    def probe(self) -> Version | None:
        """The version that is there now. Signed URLs refuse HEAD, so this asks for one byte."""
        with self.open({"Range": "bytes=0-0"}) as response:
            is_page = "html" in response.headers.get("Content-Type", "")
            if response.status not in (200, 206) or is_page:
                return None
            return version_of(response)

    def open(self, headers: Mapping[str, str]) -> HTTPResponse:
        """The first answer that is no redirect, whatever its status."""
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
            response = connection.get(url, sent, proxy, lambda: self._tls, timeout)
            location = response.headers.get("Location")
            if response.status not in _REDIRECTS or not location:
                return response
            cookies.extract_cookies(response, request)
            response.close()
            # http.client has read the header as Latin-1, and this gives its bytes back.
            address = urljoin(url.geturl(), location.strip()).encode("latin-1")
        raise Unreachable(f"more than {_MOST_REDIRECTS} redirects; check the URL")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return connection.tls_context(self.certificates)

    def _secret_headers(self, url: SplitResult) -> dict[str, str]:
        origin = urlsplit(self.address)
        host = url.hostname or ""
        is_at_origin = _stays_on(origin, url)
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


def _stays_on(origin: SplitResult, url: SplitResult) -> bool:
    """The same scheme, host and port, or the usual step from HTTP up to HTTPS."""
    if url.hostname != origin.hostname:
        return False
    before = (origin.scheme, port_of(origin))
    after = (url.scheme, port_of(url))
    return before == after or (before, after) == (("http", 80), ("https", 443))


def _for_the_wire(url: SplitResult) -> SplitResult:
    """In ASCII, and without its login and fragment."""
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
