"""An HTTP server that is also a package index, records what it is asked, and can be told to misbehave."""

from contextlib import contextmanager

from scripts.server import Handler, serve
from tests.support import artifacts


class Web:
    def __init__(self, server):
        self.url, self.directory = server.url, server.directory
        self.requests = []  # each a path and its headers
        self.tricks = {}  # for a file's name, a function of the handler that answers in its place

    def put(self, name, content):
        data = content if isinstance(content, bytes) else artifacts.tarball(content)
        (self.directory / name).write_bytes(data)
        return f"{self.url}/{name}"

    def asked_for(self, name):
        return [headers for path, headers in self.requests if name in path]


@contextmanager
def web_server(directory, host="127.0.0.1"):
    class Scripted(Handler):
        def do_GET(self):
            web.requests.append((self.path, dict(self.headers)))
            trick = web.tricks.get(
                self.path.partition("?")[0].rpartition("/")[2]
            ) or web.tricks.get("*")
            trick(self) if trick else super().do_GET()

    directory.mkdir()
    with serve(directory, Scripted, host) as server:
        web = Web(server)
        for name, version in (
            ("left", "1.0"),
            ("right", "1.0"),
            ("right", "2.0"),
            ("extra", "1.0"),
        ):
            web.put(*artifacts.wheel(name, version))
        yield web
