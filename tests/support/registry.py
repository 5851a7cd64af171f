"""Debian's docker-registry on loopback, with a login, and images pushed to it by skopeo."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.artifacts import unpack
from tests.support.driver import wait_until

LOGIN = ("reader", "registry-password")
_HTPASSWD = "reader:$2y$04$CxKHkGlJKHWk0w5Uo24bVe8h0gWlXV.rnkoIj7i.snGJiq8JR2Z3G\n"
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

    def push(self, name, *settings):
        """`settings` are options of `umoci config`."""
        configure = ["umoci", "config", "--image", self.image, "--tag", "next"]
        _run(*configure, "--config.env", "PATH=/usr/bin", *settings)
        # With a plain login, Enroot cannot import a manifest in OCI's format from this registry.
        copy = ["skopeo", "copy", "--quiet", "--format=v2s2"]
        login = ["--dest-tls-verify=false", "--dest-creds", ":".join(LOGIN)]
        _run(*copy, *login, f"oci:{self.directory}/oci:next", f"docker://{self.host}/{name}")
        return f"{self.host}/{name}"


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
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(answers)
            yield Registry(directory, host, base)
        finally:
            server.kill()
