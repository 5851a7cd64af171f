"""Names a process, so that another on the same node can tell for certain that it has ended."""

import os
import zlib
from functools import cache


@cache
def _pid_space() -> str:
    """Names this boot and PID namespace, outside which a process id means nothing.

    Neither changes while a process lives.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            boot = file.read(8).decode()
        namespace = zlib.crc32(os.readlink("/proc/self/ns/pid").encode())
    except OSError:
        # A name that nobody shares, so that no other process draws conclusions from our id.
        return os.urandom(8).hex()
    return f"{boot}{namespace:08x}"


def this_process() -> str:
    return f"{_pid_space()}-{os.getpid()}"


def is_here(process: str) -> bool:
    """Whether `process` is of our boot and PID namespace, so that we can look for it."""
    space, _, pid = process.partition("-")
    return space == _pid_space() and pid.isdecimal() and len(pid) < 10


def has_ended(process: str) -> bool:
    """False also where it cannot be known."""
    if not is_here(process):
        return False
    _, _, pid = process.partition("-")
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
