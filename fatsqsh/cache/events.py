"""A record of answers and removals, for `stats` and `explain`.

Appending is not atomic between NFS clients, so each user on each node has a file for each day, and
nothing needs a lock. A file stops growing at LARGEST_FILE, and builds and prunes remove the files
that are older than KEPT_DAYS.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from msgspec.structs import replace

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.layout import Area, key_of
from fatsqsh.core.build_records import Revision
from fatsqsh.core.files import names_unless_link, remove
from fatsqsh.core.records import Record, from_json, parse_json, to_json
from fatsqsh.core.units import DAY

KEPT_DAYS = 30
LARGEST_FILE = 2 << 20
_FILE_NAME = re.compile(r"(?P<day>\d{8})\.[\w.-]+\.jsonl")


class EventKind(StrEnum):
    """Each status of an answer, the removal of an image, and the layers of a build."""

    HIT = "hit"
    BUILT = "built"
    MISS = "miss"
    FALLBACK = "fallback"
    PRUNED = "pruned"
    LAYERS = "layers"
    JOB = "job"  # a job has started


class Event(Record, omit_defaults=True):
    time: int
    event: EventKind
    key: str
    image: str | None = None  # the id of the image that was served, or what names a removed one
    saved: float | None = None  # the seconds of installing that a hit saved
    job: str | None = None  # the caller's Slurm job
    gpus: int | None = None  # of that job
    cause: str | None = None  # of a fallback; text, because a later release may know more causes
    reason: str | None = None  # for a removal
    layers_built: int | None = None
    layers_reused: int | None = None
    array_task: str | None = None  # such as 1234_7
    revision: Revision | None = None  # of the checkout that a job started with

    def line(self) -> str:
        return json.dumps(to_json(self), separators=(",", ":"))

    @staticmethod
    def now(kind: EventKind, key: str) -> "Event":
        return Event(int(time.time()), kind, key)


def record(cache: Cache, event: Event) -> None:
    """Append an event. Write errors are ignored, because statistics must never fail a job."""
    line = event.line() + "\n"
    with suppress(OSError):
        descriptor = cache.open(todays_file(cache), os.O_APPEND)
        with open(descriptor, "ab", buffering=0) as file:
            if os.fstat(descriptor).st_size < LARGEST_FILE:
                file.write(line.encode())


def todays_file(cache: Cache) -> Path:
    return cache.events(_day(days_ago=0))


def record_removal(cache: Cache, name: str, reason: str, written: float = 0) -> None:
    """`written`, the image's time, identifies a removal that two prunes both record."""
    event = replace(Event.now(EventKind.PRUNED, key_of(name)), reason=reason)
    if written:
        event = replace(event, image=f"{name}@{written}")
    record(cache, event)


def record_layers(cache: Cache, key: str, reused: Sequence[bool]) -> None:
    """`reused` has an item for each layer of a build."""
    if not reused:
        return
    event = Event.now(EventKind.LAYERS, key)
    record(cache, replace(event, layers_built=reused.count(False), layers_reused=sum(reused)))


def read(cache: Cache) -> Iterator[Event]:
    """All events, day by day. Damaged lines are skipped."""
    if not cache.exists():
        return
    directory = cache.area(Area.EVENTS)
    for name in sorted(filter(_FILE_NAME.fullmatch, names_unless_link(directory))):
        with suppress(OSError), open(directory / name, "rb", opener=_open_plain_file) as file:
            for line in (file.read(2 * LARGEST_FILE) or b"").splitlines():
                if event := from_json(Event, parse_json(line)):
                    yield event


def _open_plain_file(path: str, flags: int) -> int:
    """Another user may have put a link in its place, or a named pipe that never opens."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def expire(cache: Cache) -> None:
    directory = cache.area(Area.EVENTS)
    oldest = _day(days_ago=KEPT_DAYS)
    for name in names_unless_link(directory):
        match = _FILE_NAME.fullmatch(name)
        if match and match["day"] < oldest:
            remove(directory / name)


def _day(days_ago: int) -> str:
    return time.strftime("%Y%m%d", time.gmtime(time.time() - days_ago * DAY))
