"""Helpers for files: reading and removing them, their file system, and their owning process."""

from __future__ import annotations

import os
import pwd
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.errors import UsageError

MAX_TEXT_FILE = 1 << 20  # a recipe, or a file of logins or settings


# Prefixes of file system types, so nfs4 and fuse.sshfs match too.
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


def unique() -> str:
    return os.urandom(6).hex()


def names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def names_unless_link(directory: Path) -> list[str]:
    """Empty if another user has put a link in the place of a shared directory."""
    return [] if directory.is_symlink() else names_in(directory)


def modified(path: Path | str) -> float:
    """The modification time, or 0 for a missing file."""
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0


def remove(path: Path | str) -> None:
    with suppress(OSError):
        os.unlink(path)


def read_small_file(path: Path | str) -> bytes:
    """Raises OSError, or a usage error for a file past the limit."""
    with open(path, "rb") as file:
        data = file.read(MAX_TEXT_FILE + 1)
    if len(data) > MAX_TEXT_FILE:
        limit = f"{MAX_TEXT_FILE >> 20} MiB"
        raise UsageError(f"{path} is larger than the limit of {limit}; is it the right file?")
    return data


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@cache
def _pid_space() -> str:
    """An id for this boot and PID namespace, outside which a process id means nothing.

    The result is cached, since a process keeps its boot and its namespace for life.
    """
    try:
        boot = boot_id()[:8]
        namespace = zlib.crc32(os.readlink("/proc/self/ns/pid").encode())
    except OSError:
        # A random id, so that no other process looks up our pid and takes us for dead.
        return os.urandom(8).hex()
    return f"{boot}{namespace:08x}"


def this_process() -> str:
    return f"{_pid_space()}-{os.getpid()}"


def is_on_this_node(process: str) -> bool:
    """Whether `process` is of our boot and PID namespace, so that we can look for it."""
    space, _, pid = process.partition("-")
    return space == _pid_space() and pid.isdecimal() and len(pid) < 10


def has_ended(process: str) -> bool:
    """Whether `process` is known to have exited. False for a process of another node."""
    if not is_on_this_node(process):
        return False
    _, _, pid = process.partition("-")
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class MountedFileSystem(NamedTuple):
    point: Path
    kind: str
    options: list[str]


def mounts() -> Iterator[MountedFileSystem]:
    """This process's mounts, in the order in which they were made."""
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as table:
        for line in table:
            _, escaped, kind, options = line.split(" ")[:4]
            # The kernel spells white space and backslashes in octal.
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
            yield MountedFileSystem(Path(point), kind, options.split(","))


def file_system(path: Path | str) -> tuple[str, list[str]]:
    """The type and options of the mount that holds `path`."""
    real = Path(os.path.realpath(path))
    holders = [mount for mount in mounts() if real.is_relative_to(mount.point)]
    if not holders:
        return "unknown", [""]
    # The deepest mount point wins, and of two mounts on the same point, the later.
    holder = max(reversed(holders), key=lambda mount: len(mount.point.parts))
    return holder.kind, holder.options


def mount_points_under(directory: Path) -> list[Path]:
    """Without those that a later mount on `directory` itself has covered."""
    below: list[Path] = []
    for mount in mounts():
        if mount.point == directory:
            below.clear()
        elif directory in mount.point.parents:
            below.append(mount.point)
    return below


def is_local(path: Path | str) -> bool:
    kind, _ = file_system(path)
    return not kind.startswith(NETWORK_FILE_SYSTEMS)


class _EnteredDirectory(NamedTuple):
    """A directory that `remove_tree` has entered."""

    name: str
    status: os.stat_result
    subdirectories: list[str]  # still to be removed


def remove_tree(path: Path) -> None:
    """Remove as much of a tree as possible, whatever its depth and modes. Never raises.

    shutil.rmtree runs out of stack or descriptors in a deep tree. This function keeps only one
    directory open, and climbs back through `..`.
    """
    with suppress(OSError):
        _empty(path)
        os.rmdir(path)


def _empty(top: Path) -> None:
    here = open_directory(str(top))
    try:
        levels = [_remove_files(here, top.name)]
        while levels[-1].subdirectories or len(levels) > 1:
            if levels[-1].subdirectories:
                name = levels[-1].subdirectories.pop()
                with suppress(OSError):
                    here = _change_directory(here, name)
                    levels.append(_remove_files(here, name))
                continue
            emptied = levels.pop()
            here = _change_directory(here, "..")
            if not os.path.samestat(os.fstat(here), levels[-1].status):
                return  # the directory was moved meanwhile, so `..` may lie outside the tree
            with suppress(OSError):
                os.rmdir(emptied.name, dir_fd=here)
    finally:
        os.close(here)


def _change_directory(here: int, name: str) -> int:
    there = open_directory(name, here)
    os.close(here)
    return there


def open_directory(name: str, parent: int | None = None) -> int:
    """Open a directory, but never through a symbolic link, which may lead to the host's files."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    mode = os.lstat(name, dir_fd=parent).st_mode
    # Images have directories that not even their owner may read, write or enter.
    if name != ".." and stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    return os.open(name, flags, dir_fd=parent)


def _remove_files(directory: int, name: str) -> _EnteredDirectory:
    level = _EnteredDirectory(name, os.fstat(directory), [])
    with suppress(OSError):
        for entry in list(os.scandir(directory)):
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    level.subdirectories.append(entry.name)
                else:
                    os.unlink(entry.name, dir_fd=directory)
    return level


def drop_inherited_access(directory: Path) -> None:
    """Drop the group and the default ACL that a new, private directory has from its parent.

    That group has no id in a user namespace, and the ACL would change the modes in an image.
    """
    with suppress(OSError):
        os.chown(directory, -1, os.getegid())
        os.chmod(directory, 0o700)
        os.removexattr(directory, "system.posix_acl_default")


def uid_on_host() -> int:
    """Under --container-remap-root the hook is root, in a namespace that maps this one user."""
    return _id_outside("uid_map", os.geteuid())


def gid_on_host() -> int:
    return _id_outside("gid_map", os.getegid())


def _id_outside(table: str, own: int) -> int:
    for line in Path("/proc/self", table).read_text().splitlines():
        inside, outside, count = map(int, line.split())
        if inside <= own < inside + count:
            return outside + own - inside
    return own


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
