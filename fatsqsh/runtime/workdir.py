"""Node-local scratch: chooses it, and removes it, also after a process that was killed."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.support import context, report
from fatsqsh.support.errors import Failure
from fatsqsh.support.owner import has_ended, is_here, this_process
from fatsqsh.support.units import HOUR

NETWORK_FILE_SYSTEMS = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "weka",
    "panfs",
    "9p",
    "fuse",
)


def file_system(path: Path | str) -> tuple[str, list[str]]:
    """The type and options of the mount that holds `path`."""
    real, found = os.path.realpath(path) + "/", ("", "unknown", "")
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:
            _, point, kind, options = line.split(" ")[:4]
            point = (
                re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point).rstrip("/")
                + "/"
            )
            if real.startswith(point) and len(point) >= len(found[0]):
                found = (point, kind, options)
    return found[1], found[2].split(",")


def is_local(path: Path | str) -> bool:
    return not file_system(path)[0].startswith(NETWORK_FILE_SYSTEMS)


def choose_parent(wanted: str | None) -> Path:
    """`wanted` if it can be used at all. Otherwise the first usual place, preferring a local disk."""
    if wanted:
        with suppress(OSError):
            os.makedirs(wanted, exist_ok=True)
        if not (objection := _objection(wanted)):
            return Path(wanted).resolve()
        report.note(f"the work directory {wanted} {objection}; choosing another")
    objections = {place: _objection(place) for place in _usual_places()}
    if usable := [place for place, objection in objections.items() if not objection]:
        best = min(
            usable,
            key=lambda place: (not is_local(place), file_system(place)[0] in ("tmpfs", "overlay")),
        )
        return Path(best).resolve()
    reasons = "; ".join(f"{place} {objection}" for place, objection in objections.items())
    raise Failure(Cause.FILESYSTEM, f"there is no work directory: {reasons}. Set --work-dir")


@contextmanager
def work_directory(wanted: str | None) -> Iterator[Path]:
    """A private directory. Its name, and our `flock` on it, tell `sweep` whether it is in use."""
    parent = choose_parent(wanted)
    sweep(wanted)
    path = Path(tempfile.mkdtemp(prefix=f"{_prefix()}{this_process()}.", dir=parent))
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # A parent's group has no id in a user namespace, and its default ACL would change the modes in the image.
        with suppress(OSError):
            os.chown(path, -1, os.getegid())
            os.chmod(path, 0o700)
            os.removexattr(path, "system.posix_acl_default")
        yield path
    finally:
        remove_tree(path)
        os.close(descriptor)


def sweep(wanted: str | None) -> None:
    """Remove this user's work directories whose processes are gone."""
    for place in {*_usual_places(), *([wanted] if wanted else [])}:
        with suppress(OSError):
            for path in Path(place).glob(f"{_prefix()}{'[0-9a-f]' * 16}-*.*"):
                with suppress(OSError):
                    _remove_if_abandoned(path)


def _remove_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid():
            return
        owner = path.name.removeprefix(_prefix()).partition(".")[0]
        if not has_ended(owner):
            # For a process of another boot or PID namespace, the flock is all that there is to go by.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_here(owner) or time.time() - status.st_mtime < HOUR:
                return
        remove_tree(path)
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):  # images have directories that not even their owner may write
        for directory, subdirectories, _ in os.walk(path):
            for name in subdirectories:
                with suppress(OSError):
                    if stat.S_ISDIR(os.lstat(f"{directory}/{name}").st_mode):
                        os.chmod(f"{directory}/{name}", 0o700)
        shutil.rmtree(path, ignore_errors=True)


def _prefix() -> str:
    return f"fatsqsh-{re.sub(r'[^A-Za-z0-9.-]', '_', os.uname().nodename)}-"


def _usual_places() -> list[str]:
    return [
        place
        for place in (
            context.environ().get("SLURM_TMPDIR"),
            context.environ().get("TMPDIR"),
            "/tmp",
            "/var/tmp",
        )
        if place
    ]


def _objection(place: str) -> str:
    if not os.path.isdir(place) or not os.access(place, os.W_OK | os.X_OK):
        return "cannot be written"
    if os.statvfs(place).f_flag & os.ST_NOEXEC:
        return "is mounted noexec"
    if not re.fullmatch(r"[\w/.+=@%~-]+", os.path.realpath(place)):
        return "has a space or punctuation in its path, which Enroot and skopeo cannot handle"
    return ""
