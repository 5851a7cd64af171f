"""The system calls for mounts and namespaces, which Python's standard library lacks."""

from __future__ import annotations

import errno
import os
from pathlib import Path

_NEW_MOUNTS = 0x20000
_NEW_USERS = 0x10000000

_READ_ONLY = 0x1
_REMOUNT = 0x20
_BIND = 0x1000
_MOVE = 0x2000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
_DETACH = 0x2

# Linux 5.2 added these two calls, with the same numbers on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_WORKING_DIRECTORY = -100
_CLONE_WHOLE_TREE = 0x8001
_FROM_DESCRIPTOR = 0x4


def _call(function: str, *arguments: int | str | Path | None) -> int:
    try:
        import ctypes  # a Python that was built without libffi has none
    except ImportError:
        raise OSError(errno.ENOSYS, "this Python has no ctypes") from None
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, (str, Path)):
            values.append(os.fsencode(argument))
        else:
            values.append(ctypes.c_long(argument or 0))
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*values)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def unshare_mounts() -> None:
    """From now on, what this process mounts and unmounts reaches no other."""
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _become_root()
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def _become_root() -> None:
    """In a new user namespace, where the mounts that exist can be covered but not removed."""
    user = os.geteuid()
    group = os.getegid()
    _call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def mount(kind: str, name: str, target: Path, options: str) -> None:
    _call("mount", name, target, kind, 0, options)


def bind(source: Path, target: Path) -> None:
    _call("mount", source, target, None, _BIND | _RECURSIVE, None)


def move(source: Path, target: Path) -> None:
    _call("mount", source, target, None, _MOVE, None)


def detach(point: Path) -> None:
    _call("umount2", point, _DETACH)


def remount(point: Path, writable: bool) -> None:
    # A user namespace may not drop these flags, so they are asked for again.
    flags = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    if not writable:
        flags |= _READ_ONLY
    _call("mount", None, point, None, _REMOUNT | _BIND | flags, None)


def clone_mount(point: Path) -> int:
    """A descriptor of a copy of the mount and of those below it, which no path leads to."""
    flags = _CLONE_WHOLE_TREE | os.O_CLOEXEC
    return _call("syscall", _OPEN_TREE, _WORKING_DIRECTORY, point, flags)


def attach_clone(descriptor: int, point: Path) -> None:
    _call("syscall", _MOVE_MOUNT, descriptor, "", _WORKING_DIRECTORY, point, _FROM_DESCRIPTOR)
