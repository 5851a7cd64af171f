"""The outcome of one check."""

from typing import NamedTuple

from fatsqsh.support.units import GIB, show_size

ROOM = 50 * GIB  # for one image from a large base, with a margin


class Finding(NamedTuple):
    check: str
    state: str  # ok; warning, if builds are slower or less shared; failure, if none can work
    detail: str
    fix: str = ""


def room(check: str, free: int, fix: str) -> Finding:
    state = "ok" if free >= ROOM else "warning" if free >= GIB // 10 else "failure"
    return Finding(check, state, f"{show_size(free)} free", "" if state == "ok" else fix)
