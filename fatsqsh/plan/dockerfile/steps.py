"""The steps of a Dockerfile as plain records, with every variable expanded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fatsqsh.container.image_config import ImageConfig


class Paths(NamedTuple):
    """Files of the context, or of a stage."""

    patterns: tuple[str, ...]
    stage: str = ""  # as --from names it. Empty for the context
    excludes: tuple[str, ...] = ()
    keeps_parents: bool = False
    is_literal: bool = False  # a mount's source is no glob


class Heredoc(NamedTuple):
    name: str
    text: str


class Download(NamedTuple):
    url: str
    sha256: str
    unpacks: bool

    @property
    def requirement(self) -> str:
        """As a line for pip, which is how a stamp lists the URLs to ask about."""
        return f"{self.url}#sha256={self.sha256}" if self.sha256 else self.url


class GitClone(NamedTuple):
    url: str
    revision: str
    subdirectory: str
    commit: str  # how the commit's hash must begin
    keeps_git_dir: bool

    @property
    def requirement(self) -> str:
        return f"git+{self.url}@{self.revision}"


class Copy(NamedTuple):
    """COPY and ADD."""

    paths: Paths
    others: tuple[Heredoc | Download | GitClone, ...]
    destination: str  # absolute. With a slash at its end, it is a directory
    chmod: str
    unpacks: bool  # a tar archive among `paths` stands for its contents


class BindMount(NamedTuple):
    target: str
    paths: Paths
    writable: bool  # what is written is lost


class CacheMount(NamedTuple):
    target: str
    id: str
    writable: bool
    paths: Paths | None  # what it holds at first


class SecretMount(NamedTuple):
    target: str  # empty if it goes only into `variable`
    name: str  # of the caller's variable that has the value
    variable: str
    is_required: bool


class TmpfsMount(NamedTuple):
    target: str


RunMount = BindMount | CacheMount | SecretMount | TmpfsMount


class Run(NamedTuple):
    words: tuple[str, ...]
    script: str  # a heredoc that begins with #!, and runs in place of `words`
    variables: Mapping[str, str]  # those of ARG and ENV, without the base's
    directory: str
    user: str
    mounts: tuple[RunMount, ...]


class Configure(NamedTuple):
    """Ends a stage, and writes its variables, directory and entry point if they are given."""

    config: ImageConfig | None


class Step(NamedTuple):
    line: int
    name: str  # such as "Dockerfile:7 RUN make"
    action: Copy | Run | Configure
    # A WORKDIR is not worth a layer, so the next step makes its directory.
    directories: tuple[str, ...]

    @property
    def urls(self) -> list[str]:
        """Those of an ADD, as requirement lines."""
        others = self.action.others if isinstance(self.action, Copy) else ()
        return [one.requirement for one in others if not isinstance(one, Heredoc)]

    @property
    def paths(self) -> list[Paths]:
        """All that it can see of the context and of other stages."""
        if isinstance(self.action, Copy):
            return [self.action.paths] if self.action.paths.patterns else []
        mounts = self.action.mounts if isinstance(self.action, Run) else ()
        return [
            mount.paths
            for mount in mounts
            if isinstance(mount, BindMount | CacheMount) and mount.paths
        ]
