"""One HTTP request, sent directly or through a proxy."""

from __future__ import annotations

import base64
import io
import os
import socket
import ssl
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any, Callable, Mapping, Sequence, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

T = TypeVar("T")

_PORTS = {"http": 80, "https": 443}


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


def get(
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
        # Unlike `getresponse`, this leaves the socket to the response alone, whatever it says.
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
    """A connection to `url` inside one to the proxy, which may itself be encrypted."""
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
    """As much of a socket as http.client needs. `ssl` cannot wrap a socket that is encrypted."""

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
