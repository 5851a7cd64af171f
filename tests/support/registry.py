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
    def __init__(self, directory, host, base):
        self.directory, self.host, self.image = directory, host, f"{directory}/oci:base"
        _run("umoci", "init", "--layout", directory / "oci")
        _run("umoci", "new", "--image", self.image)
        _run("tar", "-cf", directory / "layer.tar", "-C", unpack(base, directory / "root"), ".")
        _run("umoci", "raw", "add-layer", "--image", self.image, directory / "layer.tar")

    def push(self, name, *settings):
        """`settings` are options of `umoci config`."""
        _run(
            "umoci",
            "config",
            "--image",
            self.image,
            "--tag",
            "next",
            "--config.env",
            "PATH=/usr/bin",
            *settings,
        )
        # With a plain login, Enroot cannot import a manifest in OCI's format from this registry.
        options = [
            "--quiet",
            "--format=v2s2",
            "--dest-tls-verify=false",
            "--dest-creds",
            ":".join(LOGIN),
        ]
        _run(
            "skopeo",
            "copy",
            *options,
            f"oci:{self.directory}/oci:next",
            f"docker://{self.host}/{name}",
        )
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

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        ["docker-registry", "serve", directory / "config.yml"], **quiet
    ) as server:
        try:
            wait_until(answers)
            yield Registry(directory, host, base)
        finally:
            server.kill()
