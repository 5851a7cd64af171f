"""Durations, sizes and lists, as people write and read them."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.core.errors import UsageError

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

MIB = 1 << 20
GIB = 1 << 30

_SECONDS = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]+)?)"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `1.5h` or `1h30m`.

    A bare number is refused, since Slurm would read it as minutes and `sleep` as seconds.
    """
    part = rf"{_NUMBER}\s*([smhdw])\s*"
    spelled = text.strip().lower()
    if spelled != "0" and not re.fullmatch(f"(?:{part})+", spelled):
        raise UsageError(f"{text!r} is not a duration; write it like 90s, 30m, 12h or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, spelled))


def parse_size(text: str) -> int:
    """Bytes in `500G` or `1.5TiB`.

    As for `du` and `dd`, `G` and `GiB` are powers of 1024, and `GB` is a power of 1000.
    """
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])(ib?|b)?|b)?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size; write it like 500G or 1.5TiB")
    number, prefix, suffix = match.groups()
    if not prefix:
        return int(float(number))
    power = "kmgtp".index(prefix) + 1
    if suffix == "b":
        return int(float(number) * 1000**power)
    return int(float(number) * 1024**power)


class DiskShare(NamedTuple):
    """An amount of space, in bytes or as a percentage of the file system."""

    size: int = 0
    percent: float = 0

    def of(self, total: int) -> int:
        return max(self.size, int(total * self.percent / 100))


def parse_disk_share(text: str) -> DiskShare:
    """A size such as `500G`, or a share such as `10%`."""
    match = re.fullmatch(r"(100|[0-9]{1,2}(?:\.[0-9]+)?) ?%", text.strip())
    if match:
        return DiskShare(percent=float(match[1]))
    if "%" in text:
        raise UsageError(f"{text!r} is not a share of the disk; write one from 0% to 100%")
    return DiskShare(size=parse_size(text))


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text.strip()):
        raise UsageError(f"{text!r} is not a count; write a whole number above 0")
    return int(text)


def show_duration(seconds: float) -> str:
    for unit, length in (("d", DAY), ("h", HOUR), ("m", MINUTE)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    if seconds >= 10:
        return f"{seconds:.0f}s"
    return f"{max(seconds, 0):.1f}s"


def show_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} PiB"


def show_time(seconds: float) -> str | None:
    """In UTC. None for 0, which stands for a time that is not known."""
    if not seconds:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def show_some(names: Sequence[str], most: int = 5) -> str:
    """Such as "a, b, c, d, e and 3 more"."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        shown += f" and {len(names) - most} more"
    return shown
