"""Debian's docker-registry on loopback, with a login, and images pushed to it by skopeo."""

import base64
import gzip
import json
import re
import socket
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import parse_qs

from scripts.server import Handler, serve
from tests.support.artifacts import tarball, unpack
from tests.support.driver import wait_until

LOGIN = ("reader", "registry-password")
_HTPASSWD = "reader:$2y$04$CxKHkGlJKHWk0w5Uo24bVe8h0gWlXV.rnkoIj7i.snGJiq8JR2Z3G\n"
_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
_CONFIG = """version: 0.1
storage: {{filesystem: {{rootdirectory: {0}/data}}}}
http: {{addr: "{1}"}}
auth: {{htpasswd: {{realm: tests, path: {0}/htpasswd}}}}
"""


def _run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class Registry:
    """A running registry, to which variants of one base image can be pushed."""

    def __init__(self, directory, host, base):
        self.directory = directory
        self.host = host
        self.image = f"{directory}/oci:base"
        _run("umoci", "init", "--layout", directory / "oci")
        _run("umoci", "new", "--image", self.image)
        _run("tar", "-cf", directory / "layer.tar", "-C", unpack(base, directory / "root"), ".")
        _run("umoci", "raw", "add-layer", "--image", self.image, directory / "layer.tar")

    def blobs_fetched(self):
        """The size of each blob that has been downloaded so far, once for every time."""
        log = (self.directory / "access.log").read_text()
        return list(map(int, re.findall(r'"GET \S+/blobs/\S+ \S+" 200 (\d+)', log)))

    def layers_fetched(self):
        """Counts all but the small blob in which each caller reads the architecture."""
        return sum(size > 1_000_000 for size in self.blobs_fetched())

    def manifest_requests(self):
        """The method of each request for a manifest that has been granted so far."""
        log = (self.directory / "access.log").read_text()
        return re.findall(r'"(GET|HEAD) \S+/manifests/\S+ \S+" 200', log)

    def add_layer(self, files):
        """Every later push has one more layer, with this dict of files."""
        (self.directory / "layer.tar").write_bytes(gzip.decompress(tarball(files)))
        _run("umoci", "raw", "add-layer", "--image", self.image, self.directory / "layer.tar")

    def push(self, name, *settings):
        """`settings` are options of `umoci config`."""
        configure = ["umoci", "config", "--image", self.image, "--tag", "next"]
        _run(*configure, "--config.env", "PATH=/usr/bin", *settings)
        # With a plain login, Enroot cannot import a manifest in OCI's format from this registry.
        copy = ["skopeo", "copy", "--quiet", "--format=v2s2"]
        login = ["--dest-tls-verify=false", "--dest-creds", ":".join(LOGIN)]
        _run(*copy, *login, f"oci:{self.directory}/oci:next", f"docker://{self.host}/{name}")
        return f"{self.host}/{name}"

    def push_index(self, repository, tag, tags_by_architecture):
        """Make `tag` an index of images that the repository has under other tags."""
        login = "Basic " + base64.b64encode(":".join(LOGIN).encode()).decode()

        def send(method, name, kind, body=None):
            headers = {"Authorization": login, "Accept": kind, "Content-Type": kind}
            with closing(HTTPConnection(self.host)) as connection:
                connection.request(method, f"/v2/{repository}/manifests/{name}", body, headers)
                answer = connection.getresponse()
                assert answer.status < 300, answer.read()
                return answer.headers

        manifests = []
        for architecture, name in tags_by_architecture.items():
            headers = send("HEAD", name, _MANIFEST)
            manifest = {
                "mediaType": _MANIFEST,
                "digest": headers["Docker-Content-Digest"],
                "size": int(headers["Content-Length"]),
                "platform": {"os": "linux", "architecture": architecture},
            }
            manifests.append(manifest)
        index = {"schemaVersion": 2, "mediaType": _INDEX, "manifests": manifests}
        send("PUT", tag, _INDEX, json.dumps(index))
        return f"{self.host}/{repository}:{tag}"


@contextmanager
def registry_server(directory, base):
    directory.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    host = "{}:{}".format(*address)
    (directory / "htpasswd").write_text(_HTPASSWD)
    (directory / "config.yml").write_text(_CONFIG.format(directory, host))

    def answers():
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    command = ["docker-registry", "serve", directory / "config.yml"]
    with (
        open(directory / "access.log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            wait_until(answers)
            yield Registry(directory, host, base)
        finally:
            server.kill()


IDENTITY_TOKEN = "lasting-identity"
_ACCESS_TOKEN = "brief-access"


@contextmanager
def token_front(registry):
    """The registry's images behind a token service, as public registries have one.

    The server that it gives has a `host`, the `paths` that it was asked for, and settings:
    `is_public`, and a `trick` that may answer in its place and then returns True.
    """
    login = "Basic " + base64.b64encode(":".join(LOGIN).encode()).decode()

    class Front(Handler):
        def do_GET(self):
            front.paths.append(self.path)
            authorization = self.headers.get("Authorization")
            if front.trick(self):
                return
            if self.path.startswith("/token"):
                self.grant(authorization == login or (front.is_public and not authorization))
            elif authorization == f"Bearer {_ACCESS_TOKEN}":
                self.forward()
            else:
                challenge = f'Bearer realm="{front.url}/token",service="tests"'
                self.send(401, b"", {"WWW-Authenticate": challenge})

        def do_POST(self):
            form = parse_qs(self.read_body().decode())
            self.command = "GET"  # `send` gives no other method a body
            self.grant(form.get("refresh_token") == [IDENTITY_TOKEN])

        def read_body(self):
            if "Content-Length" in self.headers:
                return self.rfile.read(int(self.headers["Content-Length"]))
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
            return body

        def handle(self):
            # A TLS greeting need hold no line end, so it is answered before a line is read.
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":
                self.connection.recv(1 << 16)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def grant(self, is_allowed):
            if is_allowed:
                self.send(200, json.dumps({"access_token": _ACCESS_TOKEN}).encode())
            else:
                self.send(401, b"{}")

        def forward(self):
            accepted = ", ".join(self.headers.get_all("Accept", []))
            accepted += f", {_MANIFEST}"
            headers = {"Authorization": login, "Accept": accepted}
            with closing(HTTPConnection(registry.host)) as connection:
                connection.request(self.command, self.path, headers=headers)
                answer = connection.getresponse()
                names = ("Content-Type", "Docker-Content-Digest")
                kept = {name: answer.headers[name] for name in names if name in answer.headers}
                self.send(answer.status, answer.read(), kept)

    with serve(None, Front) as front:
        front.host = front.url.removeprefix("http://")
        front.paths = []
        front.is_public = False
        front.trick = lambda handler: False
        yield front
