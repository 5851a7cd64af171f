"""Named containers: later steps of a job see the same files, and can join a running container.

The root is unpacked, as under pyxis. A FUSE mount would be served by one step's processes, which
Slurm kills when that step ends, even if another step still uses the mount.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fatsqsh.container.roots import Root
from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree
from fatsqsh.core.request import digest
from fatsqsh.core.units import DAY
from fatsqsh.launch.owner import Process

# Takes a job's id. Returns False if Slurm cannot tell.
JobHasEnded = Callable[[str], bool]

_NO_JOB = "none"
_MAX_IDLE_SECONDS = 7 * DAY


@contextmanager
def named_root(identity: object, work: Path, unpack: Callable[[], Root]) -> Iterator[Path]:
    """The job's first step with this `identity` calls `unpack`. The root lies beside `work`."""
    with _container_directory(work.parent, identity) as directory:
        path = directory / "root"
        with _locked(directory):
            if not path.exists():
                unpack().path.rename(path)
        yield path


@contextmanager
def shared_namespaces(root: Root, of_this_step: Sequence[int]) -> Iterator[Sequence[int]]:
    """The namespaces of a step that already runs on `root`, or else those of this step.

    A file tells later steps where to find them. Each step holds its own descriptors, so the
    namespaces last until the last step ends.
    """
    directory = root.path.parent
    record = directory / f"offer-{os.getpid()}"
    with ExitStack() as held:
        with _locked(directory):
            namespaces = _open_running_namespaces(directory, held) or of_this_step
            record.write_text(json.dumps([Process.of(os.getpid()), namespaces]))
        try:
            yield namespaces
        finally:
            with _locked(directory):
                record.unlink()


def _open_running_namespaces(directory: Path, held: ExitStack) -> list[int]:
    for record in directory.glob("offer-*"):
        with suppress(OSError, ValueError):  # the step that wrote the file was killed
            (pid, started), numbers = json.loads(record.read_text())
            if not Process(pid, started).is_alive:
                continue
            namespaces = []
            for number in numbers:
                namespaces.append(os.open(f"/proc/{pid}/fd/{number}", os.O_RDONLY))
                held.callback(os.close, namespaces[-1])
            return namespaces
    return []


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    with open(directory / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def _container_directory(parent: Path, identity: object) -> Iterator[Path]:
    """Holds a shared lock on the directory, so that `sweep_named_roots` leaves it alone."""
    environ = context.environ()
    node = [os.uname().nodename, environ.get("SLURMD_NODENAME"), environ.get("SLURM_CLUSTER_NAME")]
    run = environ.get("SLURM_RESTART_COUNT")  # a job that is requeued keeps its id
    directory = parent / f"{_directory_prefix()}{_this_job()}-{digest([node, run, identity])}"
    directory.mkdir(0o700, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(descriptor)):
            raise Failure(Cause.FILESYSTEM, f"{directory} is not a private directory of yours")
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        with suppress(OSError):  # the parent's group may be unmapped in a user namespace
            os.fchown(descriptor, -1, os.getegid())
            os.fchmod(descriptor, 0o700)
        yield directory
        os.utime(descriptor)
    finally:
        os.close(descriptor)


def sweep_named_roots(parent: Path, job_has_ended: JobHasEnded) -> None:
    """Remove this user's named containers whose job has ended, or that have long been idle."""
    for directory in parent.glob(f"{_directory_prefix()}*-*"):
        job = directory.name.removeprefix(_directory_prefix()).partition("-")[0]
        if job != _NO_JOB and job == _this_job():
            continue
        with suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if it is in use
                is_idle = time.time() - status.st_mtime > _MAX_IDLE_SECONDS
                if _is_private(status) and (is_idle or (job != _NO_JOB and job_has_ended(job))):
                    remove_tree(directory)
            finally:
                os.close(descriptor)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o077


def _directory_prefix() -> str:
    return f"fatsqsh-named-{os.geteuid()}-"


def _this_job() -> str:
    job = context.environ().get("SLURM_JOB_ID", "")
    return job if job.isdecimal() else _NO_JOB
