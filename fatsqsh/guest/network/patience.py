"""How long a busy server may make us wait."""

from __future__ import annotations

import re
import time
from email.utils import mktime_tz, parsedate_tz

_MOST_SECONDS = 300
_MOST_WAITS = 10
LIMIT = f"the limit is {_MOST_WAITS} waits and {_MOST_SECONDS}s in all"


def retry_after(header: str, server_date: str) -> float | None:
    """The seconds that a Retry-After header asks for. It holds a number or a date."""
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", header.strip()):
        return float(header)
    until = _time_of(header)
    if until is None:
        return None
    now = _time_of(server_date) or time.time()
    return max(until - now, 0)


def _time_of(date: str) -> float | None:
    try:
        fields = parsedate_tz(date)
        if fields:
            return mktime_tz(fields)
    except (ValueError, OverflowError, IndexError):
        pass
    return None


class Patience:
    """What is left of the limit, for one download or one import."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._waits = 0

    def allows(self, seconds: float) -> bool:
        """Whether one more wait is within the limit. If so, it is counted."""
        if self._waits >= _MOST_WAITS or self._seconds + seconds > _MOST_SECONDS:
            return False
        self._seconds += seconds
        self._waits += 1
        return True
