"""The outcome of one check."""

from enum import StrEnum
from typing import NamedTuple

from fatsqsh.support.units import GIB, show_size

SLOW = "builds unpack the base, which is slow"
ROOM = 50 * GIB  # for one image from a large base, with a margin
_LEAST_ROOM = GIB // 10


class State(StrEnum):
    OK = "ok"
    WARNING = "warning"  # builds are slower, or less is shared
    FAILURE = "failure"  # no build can work


class Finding(NamedTuple):
    check: str
    state: State
    detail: str
    fix: str = ""


def room(check: str, free: int, fix: str) -> Finding:
    detail = f"{show_size(free)} free"
    if free >= ROOM:
        return Finding(check, State.OK, detail)
    if free >= _LEAST_ROOM:
        return Finding(check, State.WARNING, detail, fix)
    return Finding(check, State.FAILURE, detail, fix)
