"""What fatsqsh needs from a container runtime, and which namespaces this node allows it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.core import context, process
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import RuntimeName

LINKS_IN_CONTAINER = "/run/.fatsqsh-links"  # for the mounts whose paths Enroot cannot spell
# What a runtime makes in a build's root if it is missing: paths, and whether each is a directory.
MOUNT_POINTS = (
    *((path, True) for path in ("/proc", "/sys", "/dev", LINKS_IN_CONTAINER)),
    *((path, False) for path in ("/etc/hosts", "/etc/resolv.conf", "/.lock")),
)

_OWN_PIDS = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Container(NamedTuple):
    script: str  # shell text that runs in place of the image's entry point, with `arguments`
    arguments: list[str]
    mounts: list[Mount]
    # A job gets the site's hooks, which bring the GPUs. A build gets none: they leave traces.
    for_job: bool
    writable: bool = True
    user: tuple[int, int] | None = None  # a uid and a gid; None is root
    # The user whom Enroot's hooks add to /etc/passwd, also in a container whose `user` is root.
    started_by: tuple[int, int] | None = None
    mount_home: bool | None = None  # None leaves it to the site
    # Log in with a build's HOME, so that the image's profile is read, and not a mounted one.
    logs_in_as_a_build: bool = False
    variables: Mapping[str, str] = {}  # override the image's, also for Enroot's hooks
    # For a build: no login shell starts, and /tmp and /run are the image's own.
    is_like_dockers: bool = False


class Launch(NamedTuple):
    """The command and the environment that start a container."""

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
        """A prefix that runs a command as root in new user and mount namespaces."""

    def launch(self, root: Path, container: Container, private: Path) -> Launch:
        """How to start a container. `private` is an empty directory for the runtime's files."""

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        """Write a registry image to the file `output` as Enroot's squashfs."""

    def downloads(self, private: Path) -> Path:
        """Where `pull` puts each layer, under its SHA-256. It downloads none that is there."""


class Namespaces(NamedTuple):
    """Command prefixes that make namespaces. A list is empty if the node forbids that kind."""

    as_root: list[str]
    own_pids: list[str]  # after `as_root`: daemons that a recipe starts then end with the build
    refusal: str  # why there is no user namespace, or empty


def probe_namespaces(runtime: Runtime) -> Namespaces:
    as_root = runtime.namespace()
    for own_pids in (_OWN_PIDS, []):
        trial = process.capture([*as_root, *own_pids, "true"])
        if trial.returncode == 0:
            return Namespaces(as_root, own_pids, refusal="")
    refusal = trial.stderr.strip() or f"{as_root[0]} failed"
    return Namespaces(as_root=[], own_pids=[], refusal=refusal)


def helper_program(name: str) -> list[str]:
    """The words that run one of this package's stand-alone programs."""
    words = [sys.executable, "-I", "-S", "-X", "utf8", str(Path(__file__).with_name(name))]
    if libraries := context.environ().get("LD_LIBRARY_PATH"):  # a module's Python may need it
        return ["env", f"LD_LIBRARY_PATH={libraries}", *words]
    return words
