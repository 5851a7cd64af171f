"""The files of a container that has a name. Later steps of its job find them again."""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.model.key import digest
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.support import context
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import DAY

# Takes a job's id. False also where Slurm cannot tell.
JobHasEnded = Callable[[str], bool]

_NO_JOB = "none"
_LONGEST_IDLE = 7 * DAY


class NamedRoot(NamedTuple):
    directory: Path

    @property
    def changes(self) -> Path:
        """The upper directory of its overlay."""
        return self.directory / "changes"

    @property
    def unpacked(self) -> Path:
        return self.directory / "unpacked"

    def hold(self, images: Sequence[Path]) -> None:
        """Start afresh unless the files were made on these very images."""
        identity = digest([(str(image), image.stat().st_mtime_ns) for image in images])
        record = self.directory / f"images-{identity}"
        if not record.exists():
            for path in self.directory.iterdir():
                remove_tree(path)
            record.mkdir()


@contextmanager
def named_root(parent: Path, name: str, key: str) -> Iterator[NamedRoot]:
    """Waits for an earlier step's container of that name to be taken down."""
    environ = context.environ()
    node = [os.uname().nodename, environ.get("SLURMD_NODENAME"), environ.get("SLURM_CLUSTER_NAME")]
    run = environ.get("SLURM_RESTART_COUNT")  # a job that is requeued keeps its id
    directory = parent / f"{_prefix()}{_this_job()}-{digest([node, run, name, key])}"
    directory.mkdir(0o700, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(descriptor)):
            raise Failure(Cause.FILESYSTEM, f"{directory} is not a private directory of yours")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with suppress(OSError):  # a parent's group has no id in a user namespace
            os.fchown(descriptor, -1, os.getegid())
            os.fchmod(descriptor, 0o700)
        yield NamedRoot(directory)
        os.utime(descriptor)
    finally:
        os.close(descriptor)


def sweep_named_roots(parent: Path, job_has_ended: JobHasEnded) -> None:
    """Remove those of this user's jobs that have ended, and any that have long been idle."""
    for directory in parent.glob(f"{_prefix()}*-*"):
        job = directory.name.removeprefix(_prefix()).partition("-")[0]
        if job != _NO_JOB and job == _this_job():
            continue
        with suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if it is in use
                is_idle = time.time() - status.st_mtime > _LONGEST_IDLE
                if _is_private(status) and (is_idle or (job != _NO_JOB and job_has_ended(job))):
                    remove_tree(directory)
            finally:
                os.close(descriptor)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o077


def _prefix() -> str:
    return f"fatsqsh-named-{os.geteuid()}-"


def _this_job() -> str:
    job = context.environ().get("SLURM_JOB_ID", "")
    return job if job.isdecimal() else _NO_JOB
