"""Serves a directory on loopback, with ETags and ranges. /simple/ is an index of its packages."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    directory: Path

    @property
    def url(self) -> str:
        return f"http://{self.server_address[0]!s}:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        name = unquote(urlsplit(self.path).path).strip("/")
        if name.startswith("simple/"):
            self.send_index(name.removeprefix("simple/"))
        elif "/" not in name and (self.server.directory / name).is_file():
            self.send_file(self.server.directory / name)
        else:
            self.send(404, b"not found")

    def do_HEAD(self) -> None:
        self.do_GET()

    def send_index(self, project: str) -> None:
        files = [*self.server.directory.glob("*.whl"), *self.server.directory.glob("*-*.tar.gz")]
        names = [path.name for path in files if _project_of(path) == project]
        links = "".join(f'<a href="/{quote(name)}">{name}</a>' for name in names)
        page = f"<!DOCTYPE html><html><body>{links}</body></html>".encode()
        self.send(200 if names else 404, page)

    def send_file(self, path: Path, stop_after: int | None = None) -> None:
        """With `stop_after`, the connection breaks once that many bytes are sent."""
        status = path.stat()
        etag = f'"{status.st_size}-{status.st_mtime_ns}"'
        modified = formatdate(status.st_mtime, usegmt=True)
        headers = {"ETag": etag, "Last-Modified": modified, "Accept-Ranges": "bytes"}
        if self.headers.get("If-None-Match") == etag:
            self.send_head(304, 0, headers)
            return
        code = 200
        span = range(status.st_size)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        unchanged = self.headers.get("If-Range") in (None, etag, modified)
        if asked and span and unchanged:
            first = int(asked[1])
            last = int(asked[2] or status.st_size)
            span = span[first : last + 1]
            code = 206
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{status.st_size}"
        self.send_head(code, len(span), headers)
        if self.command == "GET" and span:
            with open(path, "rb") as file:
                self.connection.sendfile(file, span.start, len(span[:stop_after]))
        if stop_after is not None:
            self.close_connection = True

    def send(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_head(status, len(body), {"Content-Type": "text/html", **(headers or {})})
        if self.command == "GET":
            self.wfile.write(body)

    def send_head(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def _project_of(package: Path) -> str:
    return canonicalize_name(package.name.split("-")[0])


@contextmanager
def serve(
    directory: Path, handler: type[Handler] = Handler, host: str = "127.0.0.1"
) -> Iterator[Server]:
    with Server((host, 0), handler) as server:
        server.directory = directory
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
