"""An HTTP server and package index that records its requests, and can be told to misbehave."""

from contextlib import contextmanager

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

    directory.mkdir()
    with serve(directory, Scripted, host) as server:
        web = Web(server)
        for name, version in PACKAGES:
            web.put(*artifacts.wheel(name, version))
        yield web
