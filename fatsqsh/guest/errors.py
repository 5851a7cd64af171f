"""Why an image could not be had. The host and the container use the same words."""

from __future__ import annotations

from enum import Enum
from typing import Mapping, NamedTuple, Sequence


class Cause(str, Enum):
    """The `cause` of a fallback, for scripts and statistics."""

    ARCHITECTURE = "architecture"
    BASE = "base"
    CHANGED = "changed"
    CHECKSUM = "checksum"
    DOWNLOAD = "download"
    FILESYSTEM = "filesystem"
    FORMAT = "format"
    IMPORT = "import"
    INTERNAL = "internal"
    LOCK_TIMEOUT = "lock-timeout"
    RECIPE = "recipe"
    REMEMBERED = "remembered"
    RUNTIME = "runtime"
    SIGNAL = "signal"
    SLURM = "slurm"
    SPACE = "space"
    TARBALL = "tarball"
    TIMEOUT = "timeout"
    # The rest are for errors that never end in a fallback.
    MISSING = "missing"
    REGISTRY = "registry"
    USAGE = "usage"

    def __str__(self) -> str:
        return str(self.value)


class Scene(NamedTuple):
    """Where a step failed, for `fatsqsh debug`."""

    command: Sequence[str]  # empty if it was no program that failed
    env: Mapping[str, str]
    directory: str


class InstallError(Exception):
    """The tarball or a step of the recipe is at fault."""

    def __init__(self, cause: Cause, message: str, scene: Scene | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.scene = scene
