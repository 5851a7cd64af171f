"""Names a process so that another one on the same node can tell for certain that it has ended."""

import os
import zlib
from functools import cache


@cache
def _space() -> str:
    """Process ids mean the same only within one boot and one PID namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            boot = file.read(8).decode()
        return f"{boot}{zlib.crc32(os.readlink('/proc/self/ns/pid').encode()):08x}"
    except OSError:
        return os.urandom(8).hex()


def this_process() -> str:
    return f"{_space()}-{os.getpid()}"


def is_here(process: str) -> bool:
    space, _, number = process.partition("-")
    return space == _space() and number.isdecimal() and len(number) < 10


def has_ended(process: str) -> bool:
    """False also where it cannot be known."""
    if not is_here(process):
        return False
    try:
        os.kill(int(process.partition("-")[2]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
