"""What fatsqsh needs from a container runtime."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.model.references import RegistryImage
from fatsqsh.model.request import RuntimeName


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool = False
    options: str = ""  # for Enroot's fstab, where the user gave them in pyxis's way


class Container(NamedTuple):
    root: Path
    script: str  # shell text that runs in place of the image's entry point, with `arguments`
    arguments: list[str]
    mounts: list[Mount]
    # A job gets the site's hooks, which bring the GPUs. A build gets none: they leave traces.
    for_job: bool
    writable: bool = True
    user: tuple[int, int] | None = None  # a uid and a gid; None is root
    started_by: tuple[int, int] | None = None  # whose account the hooks add, where `user` is root
    mount_home: bool | None = None  # None leaves it to the site
    variables: Mapping[str, str] = {}  # that beat the image's own, also in the eyes of the hooks


class Launch(NamedTuple):
    """What starts a container."""

    command: list[str]
    env: dict[str, str]


class Pull(NamedTuple):
    """An image to import, and how to reach its registry."""

    image: RegistryImage
    arch: str
    login: tuple[str, str] | None  # user and password
    plain_http: bool


class Runtime(Protocol):
    name: RuntimeName

    def namespace(self) -> list[str]:
        """The words that run a command as root of new user and mount namespaces."""

    def launch(self, container: Container, private: Path) -> Launch:
        """How to start a container. `private` is an empty directory for the runtime's files."""

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        """Write a registry image to the file `output` as Enroot's squashfs."""
