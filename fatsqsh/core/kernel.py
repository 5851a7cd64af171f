"""The system calls for mounts, namespaces, ids, inotify and seccomp that Python's library lacks."""

from __future__ import annotations

import errno
import os
import struct
from pathlib import Path

_OWN_DIRECTORIES = 0x200
_NEW_MOUNTS = 0x20000

_REMOUNT = 0x20
_BIND = 0x1000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
_DETACH = 0x2

# Linux 5.2 added these two calls, with the same numbers on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_WORKING_DIRECTORY = -100
_CLONE_WHOLE_TREE = 0x8001
_FROM_DESCRIPTOR = 0x4

_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81, "s390x": 206}

_SET_NO_NEW_PRIVS = 38
_SECCOMP_CALLS = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER = 1
# Without this flag, Linux before 5.16 turns on Spectre mitigations for every filtered process.
_ALLOW_SPECULATION = 4
_INSTRUCTION_SIZE = 8


# For each architecture: its audit number, and the numbers of its chown, setuid and setgroups
# system calls in all their forms.
_CALLS = {
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}
# Operations of classic BPF.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
# Offsets in the kernel's `struct seccomp_data`.
_CALL_NUMBER = 0
_ARCHITECTURE = 4
# What a filter can return.
_ALLOW = 0x7FFF0000
_PRETEND = 0x00050000  # skip the call, and report an errno of 0


def _call(function: str, *arguments: int | str | bytes | Path | None) -> int:
    try:
        import ctypes  # a Python that was built without libffi has none
    except ImportError:
        raise OSError(errno.ENOSYS, "this Python has no ctypes") from None
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, (str, bytes, Path)):
            values.append(os.fsencode(argument))
        else:
            values.append(ctypes.c_long(argument or 0))
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*values)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def unshare_mounts() -> None:
    """Enter a private mount namespace, so that mounts and unmounts affect no other process."""
    _call("unshare", _NEW_MOUNTS)
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def enter_mounts(namespace: int) -> None:
    """Move the calling thread to the root of a mount namespace."""
    _call("unshare", _OWN_DIRECTORIES)  # threads share their root and working directories
    _call("setns", namespace, _NEW_MOUNTS)


def bind(source: Path, target: Path) -> None:
    _call("mount", source, target, None, _BIND | _RECURSIVE, None)


def detach(point: Path) -> None:
    _call("umount2", point, _DETACH)


def make_writable(point: Path) -> None:
    # A user namespace may not drop these flags, so the remount must repeat them.
    flags = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _call("mount", None, point, None, _REMOUNT | _BIND | flags, None)


def clone_mount(point: Path) -> int:
    """A descriptor for a detached copy of the mount and its submounts."""
    flags = _CLONE_WHOLE_TREE | os.O_CLOEXEC
    return _call("syscall", _OPEN_TREE, _WORKING_DIRECTORY, point, flags)


def attach_clone(descriptor: int, point: Path) -> None:
    _call("syscall", _MOVE_MOUNT, descriptor, "", _WORKING_DIRECTORY, point, _FROM_DESCRIPTOR)


def set_file_user(uid: int, gid: int, groups: list[int]) -> None:
    """Have files checked against these ids, and made with them, in the calling thread alone."""
    # The C library's setgroups would change every thread.
    packed = struct.pack(f"{len(groups)}I", *groups)
    _call("syscall", _SETGROUPS[os.uname().machine], len(groups), packed)
    for function, wanted in (("setfsgid", gid), ("setfsuid", uid)):
        _call(function, wanted)
        if _call(function, wanted) != wanted:  # it reports no error, only the id that it had
            raise OSError(errno.EPERM, f"{function}: {os.strerror(errno.EPERM)}")


def new_inotify() -> int:
    return _call("inotify_init1", os.O_CLOEXEC)


def watch(inotify: int, directory: str, events: int) -> int:
    return _call("inotify_add_watch", inotify, directory, events)


def install_seccomp_filter(program: bytes) -> None:
    """The filter applies to this process, and survives both exec and fork."""
    if not program:
        return
    import ctypes

    instructions = ctypes.create_string_buffer(program)
    count = len(program) // _INSTRUCTION_SIZE
    description = struct.pack("HP", count, ctypes.addressof(instructions))
    seccomp = _SECCOMP_CALLS[os.uname().machine]
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        _call("syscall", seccomp, _SET_MODE_FILTER, _ALLOW_SPECULATION, description)
    except OSError:  # Linux before 4.17 has neither the flag nor those mitigations
        _call("syscall", seccomp, _SET_MODE_FILTER, 0, description)


def pretend_filter(machine: str) -> bytes:
    """A seccomp filter under which changes of owner and user succeed without effect, as in Enroot.

    Only root is mapped in a container, so dpkg and tar would otherwise fail on any file that
    belongs to another user. The filter is empty for an architecture that is not listed.
    """
    if machine not in _CALLS:
        return b""
    architecture, calls = _CALLS[machine]
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        # Another architecture numbers its calls differently, so skip ahead to _ALLOW.
        _instruction(_JUMP_IF_EQUAL, architecture, skip_if_false=len(calls) + 1),
        _instruction(_LOAD, _CALL_NUMBER),
    ]
    for index, call in enumerate(calls):
        # A match skips the remaining comparisons and _ALLOW.
        program.append(_instruction(_JUMP_IF_EQUAL, call, skip_if_true=len(calls) - index))
    program.append(_instruction(_RETURN, _ALLOW))
    program.append(_instruction(_RETURN, _PRETEND))
    return b"".join(program)


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
