"""An HTTP server and package index that records its requests, and can be told to misbehave."""

import base64
import select
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from scripts.server import Handler, serve
from tests.support import artifacts

PACKAGES = [("left", "1.0"), ("right", "1.0"), ("right", "2.0"), ("extra", "1.0")]


class Web:
    """A test's handle on the server.

    `tricks` is how it misbehaves. It maps a file's name, or "*" for all others, to a function that
    gets the request's handler and answers in the server's place.
    """

    def __init__(self, server):
        self.url = server.url
        self.directory = server.directory
        self.requests = []  # each a path and its headers
        self.tricks = {}

    def put(self, name, content):
        """Serve these bytes, or a tarball of this dict of files. Returns the URL."""
        (self.directory / name).write_bytes(artifacts.as_tarball(content))
        return f"{self.url}/{name}"

    def asked_for(self, name):
        """The headers of each request with `name` in its path."""
        return [headers for path, headers in self.requests if name in path]


@contextmanager
def web_server(directory, host="127.0.0.1"):
    class Scripted(Handler):
        def do_GET(self):
            web.requests.append((self.path, dict(self.headers)))
            name = self.path.partition("?")[0].rpartition("/")[2]
            trick = web.tricks.get(name, web.tricks.get("*"))
            if trick:
                trick(self)
            else:
                super().do_GET()

        def do_POST(self):
            self.do_GET()

    directory.mkdir()
    with serve(directory, Scripted, host) as server:
        web = Web(server)
        for name, version in PACKAGES:
            web.put(*artifacts.wheel(name, version))
        yield web


def private_ca(directory):
    """A self-signed certificate for loopback and index.invalid, and a server's context with it."""
    key = directory / "key"
    certificate = directory / "ca.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    names = ["-subj", "/CN=private", "-addext", "subjectAltName=DNS:index.invalid,IP:127.0.0.1"]
    files = ["-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*request, *names, *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return certificate, context


def _relay(one, other):
    with suppress(OSError):
        while True:
            ready, _, _ = select.select([one, other], [], [])
            data = ready[0].recv(1 << 16)
            if not data:
                return
            receiver = {one: other, other: one}[ready[0]]
            receiver.sendall(data)


@contextmanager
def tls_front(url, context):
    """An HTTPS address for the plain server at `url`."""

    class Front(Handler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(self.connection, server_side=True) as client,
                socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server,
            ):
                _relay(client, server)

    with serve(None, Front) as front:
        yield front.url.replace("http:", "https:")


@contextmanager
def tunnel_to(url):
    """A proxy that connects every tunnel to the server at `url`, so the host need not exist."""

    class Proxy(Handler):
        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server:
                _relay(self.connection, server)

    with serve(None, Proxy) as proxy:
        yield proxy.url


def require_login(web, login):
    def answer(handler):
        if handler.headers["Authorization"] == f"Basic {base64.b64encode(login).decode()}":
            Handler.do_GET(handler)
        else:
            handler.send(401, b"", {"WWW-Authenticate": "Basic"})

    web.tricks["*"] = answer
