"""A record of answers and removals, for `stats` and `explain`.

Appending is not atomic between NFS clients, so each user on each node has a file for each day, and nothing needs a
lock. A file stops growing at LARGEST_FILE, and builds and prunes remove those that are older than KEPT_DAYS.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fatsqsh.cache.files import parse_json
from fatsqsh.cache.layout import Cache, names_in, remove
from fatsqsh.support.units import DAY

KEPT_DAYS = 30
LARGEST_FILE = 2 << 20
_FIELDS = ("time", "event", "key")
_FILE = re.compile(r"(\d{8})\.[\w.-]+\.jsonl")


def record(cache: Cache, event: str, key: str, **details: Any) -> None:
    host = re.sub(r"[^\w.-]", "_", os.uname().nodename)
    line = json.dumps(
        {"time": int(time.time()), "event": event, "key": key, **details}, separators=(",", ":")
    )
    with suppress(OSError):
        path = cache.root / "stats" / f"{_day(0)}.{host}.{os.geteuid()}.jsonl"
        with open(cache.open(path, os.O_APPEND), "ab", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < LARGEST_FILE:
                file.write(line.encode() + b"\n")


def read(cache: Cache) -> Iterator[dict[str, Any]]:
    for name in sorted(
        filter(_FILE.fullmatch, names_in(cache.root / "stats") if cache.exists() else [])
    ):
        with suppress(OSError), open(cache.root / "stats" / name, "rb") as file:
            events = (parse_json(line) for line in file)
            yield from (
                event
                for event in events
                if [type(event.get(name)) for name in _FIELDS] == [int, str, str]
            )


def expire(cache: Cache) -> None:
    directory = cache.root / "stats"
    for name in [] if directory.is_symlink() else names_in(directory):
        if (match := _FILE.fullmatch(name)) and match[1] < _day(KEPT_DAYS):
            remove(directory / name)


def _day(ago: int) -> str:
    return time.strftime("%Y%m%d", time.gmtime(time.time() - ago * DAY))
