"""Node-local scratch: chooses it, and removes it, also after a process that was killed."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fatsqsh.core import context, process, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import (
    drop_inherited_access,
    file_system,
    has_ended,
    is_local,
    is_on_this_node,
    open_directory,
    remove_tree,
    this_process,
)
from fatsqsh.core.units import HOUR, MIB

_LARGE = 64 * MIB
_COST_OF_A_FILE = MIB // 16  # removing a file takes about as long as freeing this many bytes
_REMOVE_IN_BACKGROUND = """
while [ "$2" ] && kill -0 "$2"; do sleep 1; done
rm -rf "$1" || { chmod -R u+rwX "$1"; rm -rf "$1"; }
"""


@context.once_per_call
def choose_parent(wanted: str | None) -> Path:
    """Where to put work directories: `wanted` if usable, else the best of the usual places."""
    if wanted:
        with suppress(OSError):
            os.makedirs(wanted, exist_ok=True)
        objection = _why_unusable(wanted)
        if not objection:
            return Path(wanted).resolve()
        report.note(f"the work directory {wanted} {objection}; choosing another")
    objections = {place: _why_unusable(place) for place in _usual_places()}
    usable = [place for place, objection in objections.items() if not objection]
    if usable:
        return Path(min(usable, key=_drawbacks)).resolve()
    reasons = "; ".join(f"{place} {objection}" for place, objection in objections.items())
    raise Failure(Cause.FILESYSTEM, f"there is no work directory: {reasons}. Set --work-dir")


def _drawbacks(place: str) -> tuple[bool, bool]:
    """A sort key that puts a local disk first, and a network file system last.

    In between come tmpfs, which takes the job's memory, and overlayfs, which cannot hold an
    overlay's upper directory.
    """
    kind, _ = file_system(place)
    return not is_local(place), kind in ("tmpfs", "overlay")


@contextmanager
def work_directory(
    wanted: str | None, may_linger: bool = False, last_user: Callable[[], str] | None = None
) -> Iterator[Path]:
    """A private directory. Its name, and our `flock` on it, tell `sweep` whether it is in use.

    With `may_linger`, a block that succeeds leaves a large directory to a background removal.
    With `last_user`, which gives a process's id, that removal waits for the end of that process.
    """
    parent = choose_parent(wanted)
    sweep(wanted)
    path = Path(tempfile.mkdtemp(prefix=f"{_prefix()}{this_process()}.", dir=parent))
    descriptor = os.open(path, os.O_RDONLY)
    lingers = False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        drop_inherited_access(path)
        yield path
        if last_user:
            _start_removal(path, descriptor, after=last_user())
            lingers = True
        elif may_linger and _is_large(path):
            lingers = _start_removal(path, descriptor)
    finally:
        if not lingers:
            remove_tree(path)
        os.close(descriptor)


def _is_large(top: Path) -> bool:
    """Whether the tree is large enough to be worth removing in a background process."""
    size = 0
    directories = [str(top)]  # it grows as the loop goes
    for directory in directories:
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                size += _COST_OF_A_FILE + entry.stat(follow_symlinks=False).st_size
                if size > _LARGE:
                    return True
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
    return False


def _start_removal(path: Path, locked: int, after: str = "") -> bool:
    """Remove `path` in a process that outlives us, and that inherits only our `flock`."""
    command = ["/bin/sh", "-c", _REMOVE_IN_BACKGROUND, "fatsqsh-clean-up", str(path), after]
    try:
        process.start_detached(command, keeping=[locked])
    except OSError:
        return False
    return True


def sweep(wanted: str | None) -> None:
    """Remove this user's work directories whose processes are gone."""
    places = set(_usual_places())
    if wanted:
        places.add(wanted)
    pattern = _prefix() + "[0-9a-f]" * 16 + "-*.*"  # as `work_directory` names them
    for place in places:
        with suppress(OSError):
            for path in Path(place).glob(pattern):
                # No leftover, not even one with a garbled name, may stop this call.
                with suppress(OSError, ValueError, OverflowError):
                    _remove_if_abandoned(path)


def _remove_if_abandoned(path: Path) -> None:
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        return
    descriptor = open_directory(str(path))
    try:
        owner, _, _ = path.name.removeprefix(_prefix()).partition(".")
        if not has_ended(owner):
            # The owner may be of another boot or PID namespace. Then we can only go by its flock,
            # which makes this call raise, and by the directory's age.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_on_this_node(owner) or time.time() - status.st_mtime < HOUR:
                return
        if not _is_being_removed(descriptor):
            remove_tree(path)
    finally:
        os.close(descriptor)


def _is_being_removed(descriptor: int) -> bool:
    """Once its owner has ended, only the process of `_start_removal` can hold the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _prefix() -> str:
    node = re.sub(r"[^A-Za-z0-9.-]", "_", os.uname().nodename)
    return f"fatsqsh-{node}-"


def _usual_places() -> list[str]:
    environ = context.environ()
    places = [environ.get("SLURM_TMPDIR"), environ.get("TMPDIR"), "/tmp", "/var/tmp"]
    return [place for place in places if place]


def _why_unusable(place: str) -> str:
    """Why `place` cannot hold a work directory, or "" if it can."""
    if not os.path.isdir(place) or not os.access(place, os.W_OK | os.X_OK):
        return "cannot be written"
    if os.statvfs(place).f_flag & os.ST_NOEXEC:
        return "is mounted noexec"
    if not re.fullmatch(r"[\w/.+=@%~-]+", os.path.realpath(place)):
        return "has a space or punctuation in its path, which Enroot and skopeo cannot handle"
    return ""
