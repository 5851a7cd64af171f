"""The errors and failure causes that the host and the container share."""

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
    SECRET = "secret"
    SIGNAL = "signal"
    SLURM = "slurm"
    SPACE = "space"
    TARBALL = "tarball"
    TIMEOUT = "timeout"
    # The rest are for errors that never end in a fallback.
    MISSING = "missing"
    NOT_LIVE = "not-live"
    REGISTRY = "registry"
    USAGE = "usage"

    def __str__(self) -> str:
        return str(self.value)


class FailedCommand(NamedTuple):
    """Where a step failed, for `fatsqsh debug`."""

    command: Sequence[str]  # empty if the failure was not in an external program
    env: Mapping[str, str]
    directory: str


class InstallError(Exception):
    """The tarball or a step of the recipe is at fault."""

    def __init__(
        self, cause: Cause, message: str, failed_command: FailedCommand | None = None
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.failed_command = failed_command
