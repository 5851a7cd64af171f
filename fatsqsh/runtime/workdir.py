"""Node-local scratch: chooses it, and removes it, also after a process that was killed."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.support import context, process, report
from fatsqsh.support.errors import Failure
from fatsqsh.support.owner import has_ended, is_here, this_process
from fatsqsh.support.units import HOUR, MIB

# How their types begin: nfs4 and fuse.sshfs count too.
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

_LARGE = 64 * MIB
_COST_OF_A_FILE = MIB // 16  # removing a file takes about as long as freeing this many bytes
_REMOVE_IN_BACKGROUND = '{ rm -rf "$1" || { chmod -R u+rwX "$1"; rm -rf "$1"; }; } &'


def file_system(path: Path | str) -> tuple[str, list[str]]:
    """The type and options of the mount that holds `path`."""
    real = Path(os.path.realpath(path))
    found = ("unknown", [""])
    depth = 0
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:
            _, escaped, kind, options = line.split(" ")[:4]
            mount_point = Path(_unescape(escaped))
            # The deepest mount point wins, and of two mounts on the same point, the later.
            if len(mount_point.parts) >= depth and real.is_relative_to(mount_point):
                found = (kind, options.split(","))
                depth = len(mount_point.parts)
    return found


def _unescape(mount_point: str) -> str:
    """The kernel spells white space and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount_point)


def is_local(path: Path | str) -> bool:
    kind, _ = file_system(path)
    return not kind.startswith(NETWORK_FILE_SYSTEMS)


def choose_parent(wanted: str | None) -> Path:
    """`wanted` if it can be used at all. Otherwise the best of the usual places."""
    if wanted:
        with suppress(OSError):
            os.makedirs(wanted, exist_ok=True)
        objection = _objection(wanted)
        if not objection:
            return Path(wanted).resolve()
        report.note(f"the work directory {wanted} {objection}; choosing another")
    objections = {place: _objection(place) for place in _usual_places()}
    usable = [place for place, objection in objections.items() if not objection]
    if usable:
        return Path(min(usable, key=_drawbacks)).resolve()
    reasons = "; ".join(f"{place} {objection}" for place, objection in objections.items())
    raise Failure(Cause.FILESYSTEM, f"there is no work directory: {reasons}. Set --work-dir")


def _drawbacks(place: str) -> tuple[bool, bool]:
    """Sorts a local disk first, and the network last.

    Between them come tmpfs, which takes the job's memory, and an overlay, which cannot hold ours.
    """
    kind, _ = file_system(place)
    return not is_local(place), kind in ("tmpfs", "overlay")


@contextmanager
def work_directory(wanted: str | None, may_linger: bool = False) -> Iterator[Path]:
    """A private directory. Its name, and our `flock` on it, tell `sweep` whether it is in use.

    With `may_linger`, a block that succeeds does not wait for the removal of a large one.
    """
    parent = choose_parent(wanted)
    sweep(wanted)
    path = Path(tempfile.mkdtemp(prefix=f"{_prefix()}{this_process()}.", dir=parent))
    descriptor = os.open(path, os.O_RDONLY)
    lingers = False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Shed what the parent handed down. Its group has no id in a user namespace, and its
        # default ACL would change the modes of the files in the image.
        with suppress(OSError):
            os.chown(path, -1, os.getegid())
            os.chmod(path, 0o700)
            os.removexattr(path, "system.posix_acl_default")
        yield path
        if may_linger and _is_large(path):
            lingers = _start_removal(path, descriptor)
    finally:
        if not lingers:
            remove_tree(path)
        os.close(descriptor)


def _is_large(top: Path) -> bool:
    """Whether its removal is worth a process. It looks no further than it has to."""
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


def _start_removal(path: Path, locked: int) -> bool:
    """In a process that outlives us. It has our `flock`, and nothing else of ours."""
    try:
        started = subprocess.run(
            ["/bin/sh", "-c", _REMOVE_IN_BACKGROUND, "fatsqsh-clean-up", path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[locked],
            env=process.clean_environment(),
            cwd="/",
            start_new_session=True,
        )
    except OSError:
        return False
    return started.returncode == 0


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
    descriptor = _open_directory(str(path))
    try:
        owner, _, _ = path.name.removeprefix(_prefix()).partition(".")
        if not has_ended(owner):
            # The owner may be of another boot or PID namespace. Then we can only go by its flock,
            # which makes this call raise, and by the directory's age.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_here(owner) or time.time() - status.st_mtime < HOUR:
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


class _Level(NamedTuple):
    """A directory that `remove_tree` has entered."""

    name: str
    status: os.stat_result
    subdirectories: list[str]  # those that are still to be removed


def remove_tree(path: Path) -> None:
    """Remove all that can be removed, whatever its depth and modes. It never raises.

    shutil.rmtree runs out of stack or descriptors in a deep tree. This holds one directory open,
    and climbs back through `..`.
    """
    with suppress(OSError):
        _empty(path)
        os.rmdir(path)


def _empty(top: Path) -> None:
    here = _open_directory(str(top))
    try:
        levels = [_remove_files(here, top.name)]
        while levels[-1].subdirectories or len(levels) > 1:
            if levels[-1].subdirectories:
                name = levels[-1].subdirectories.pop()
                with suppress(OSError):
                    here = _move(here, name)
                    levels.append(_remove_files(here, name))
                continue
            emptied = levels.pop()
            here = _move(here, "..")
            if not os.path.samestat(os.fstat(here), levels[-1].status):
                return  # it was moved meanwhile, so `..` may lie outside the tree
            with suppress(OSError):
                os.rmdir(emptied.name, dir_fd=here)
    finally:
        os.close(here)


def _move(here: int, name: str) -> int:
    there = _open_directory(name, here)
    os.close(here)
    return there


def _open_directory(name: str, parent: int | None = None) -> int:
    """Never through a link, which may lead to the host's files."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    mode = os.lstat(name, dir_fd=parent).st_mode
    # Images have directories that not even their owner may read, write or enter.
    if name != ".." and stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    return os.open(name, flags, dir_fd=parent)


def _remove_files(directory: int, name: str) -> _Level:
    level = _Level(name, os.fstat(directory), [])
    with suppress(OSError):
        for entry in list(os.scandir(directory)):
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    level.subdirectories.append(entry.name)
                else:
                    os.unlink(entry.name, dir_fd=directory)
    return level


def _prefix() -> str:
    node = re.sub(r"[^A-Za-z0-9.-]", "_", os.uname().nodename)
    return f"fatsqsh-{node}-"


def _usual_places() -> list[str]:
    environ = context.environ()
    places = [environ.get("SLURM_TMPDIR"), environ.get("TMPDIR"), "/tmp", "/var/tmp"]
    return [place for place in places if place]


def _objection(place: str) -> str:
    """Why `place` cannot hold a work directory, or nothing."""
    if not os.path.isdir(place) or not os.access(place, os.W_OK | os.X_OK):
        return "cannot be written"
    if os.statvfs(place).f_flag & os.ST_NOEXEC:
        return "is mounted noexec"
    if not re.fullmatch(r"[\w/.+=@%~-]+", os.path.realpath(place)):
        return "has a space or punctuation in its path, which Enroot and skopeo cannot handle"
    return ""
