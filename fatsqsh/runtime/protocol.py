"""What fatsqsh needs from a container runtime."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.model.references import RegistryImage


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool = False


class Container(NamedTuple):
    """A writable container whose user is root."""

    root: Path
    script: str  # shell text that runs in place of the image's entry point, with `arguments`
    arguments: list[str]
    mounts: list[Mount]
    for_job: (
        bool  # with the site's hooks, GPUs among them. A build gets none, since they leave traces
    )


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]


class Pull(NamedTuple):
    image: RegistryImage
    arch: str
    login: tuple[str, str] | None
    plain_http: bool


class Runtime(Protocol):
    name: str

    def namespace(self) -> list[str]:
        """The words that run a command as root of new user and mount namespaces."""

    def launch(self, container: Container, private: Path) -> Launch:
        """How to start a container. `private` is an empty directory for the runtime's own files."""

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        """Write a registry image to the file `output` as Enroot's squashfs."""
