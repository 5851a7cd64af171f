"""Detects that a tarball or a requirement's URL has new content, and records the change.

A record decides only while the server is silent, and otherwise saves reading the tarball again.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from fatsqsh.cache.directory import Cache, read_record, time_limited, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import TarballValidators, UrlVersion, Validators
from fatsqsh.core.records import Record, to_json
from fatsqsh.core.request import Request, Settings, digest

T = TypeVar("T")

UNFINISHED = "unfinished"  # in place of the checksum of a file that was not read in time
_SETTLED_SECONDS = 60


class ChangeRecord(Record):
    has_changed: bool = False
    validators: TarballValidators | None = None  # the tarball's, when it was last read


@time_limited
def _recall_change(cache: Cache, name: str) -> ChangeRecord:
    change = ChangeRecord()
    with suppress(OSError):
        change = read_record(ChangeRecord, cache.record(Area.CHANGES, name))
        if change.has_changed:  # prune must not take the record while the old image is asked for
            os.utime(cache.record(Area.CHANGES, name))
    return change


@time_limited
def _record_change(cache: Cache, name: str, change: ChangeRecord) -> None:
    with suppress(OSError):
        write_record(cache, cache.record(Area.CHANGES, name), change)


def _tarball_record_name(request: Request, built: TarballValidators) -> str:
    """All the images of one tarball share it, whatever their bases and recipes."""
    subject = request.tarball_id or (request.tarball and request.tarball.identity())
    return digest([subject, to_json(built)])


def _urls_record_name(request: Request, built: Sequence[UrlVersion]) -> str:
    """The field "base" means nothing, but the names of the records in stored caches include it."""
    return digest([request.key, {"base": None, "urls": [to_json(url) for url in built]}])


class Question:
    """The time that one check has for a server's answer, and for reading a file if it must."""

    def __init__(self, settings: Settings) -> None:
        self.seconds = settings.network_timeout
        self._reading_ends = time.monotonic() + settings.build_timeout

    def ask(self, subject: object, ask: Callable[[], T | None]) -> T | None:
        """Return `ask()`, or None on failure or timeout: a server's outage must not break a hit."""
        with suppress(Failure):
            if answer := tasks.within(self.seconds, Failure(Cause.TIMEOUT, "no answer"), ask):
                return answer
        note_silence(subject)
        return None

    def read(self, read_sha256: Callable[[], str | None]) -> str | None:
        """A file's checksum, UNFINISHED if its server is too slow, or None if reading fails."""
        with tasks.Task(read_sha256, grace=0) as task, suppress(Failure, OSError):
            if not task.wait(max(0, self._reading_ends - time.monotonic())):
                return UNFINISHED
            return task.result()
        return None


def note_silence(subject: object) -> None:
    report.note(f"no answer about {subject}; going by what was last seen")


def tarball_change(
    request: Request,
    built: TarballValidators,
    now: TarballValidators,
    read_sha256: Callable[[], str | None] = lambda: None,
) -> str:
    """Describe the change since the build, or return "". `now` is empty if the server is silent."""
    cache = Cache.of(request.settings)
    name = _tarball_record_name(request, built)
    change = last = _recall_change(cache, name)
    is_same_place = now.location is not None and now.location == built.location
    sha256 = None
    if _known_to_match(built, now):
        change = ChangeRecord()
    elif _known_to_differ(built.size, now.size) or (differ(built, now) and not built.sha256):
        change = ChangeRecord(has_changed=True)
    elif built.sha256 and is_same_place and now != last.validators:
        # Some servers send no date, or a new one each time, and an upload may be a repeat.
        sha256 = read_sha256()
        if sha256 and sha256 != UNFINISHED:
            change = ChangeRecord(sha256 != built.sha256, now if _is_settled(now) else None)
        elif differ(built, now):
            change = ChangeRecord(has_changed=True)

    if change != last:
        _record_change(cache, name, change)
    if sha256 == UNFINISHED:
        return "the tarball, which cannot be read in time, may have changed"
    if change.has_changed:
        return "the tarball has changed"
    return ""


def urls_change(
    request: Request, built: Sequence[UrlVersion], now: Mapping[UrlVersion, str]
) -> str:
    """Describe which requirement's URL has changed, or return "". `now` lacks the silent ones."""
    cache = Cache.of(request.settings)
    name = _urls_record_name(request, built)
    change = last = _recall_change(cache, name)
    answered = {old: version for old, version in now.items() if version != UNFINISHED}
    changed = [old.url for old, version in answered.items() if version != old.version]
    # Only a full set of answers can clear a change. Some URLs have never given one.
    # Those are no change for the record, which would condemn the next such build too.
    has_changed = any(old.version not in ("", version) for old, version in answered.items())
    if has_changed or (answered and all(old in answered for old in built if old.version)):
        change = ChangeRecord(has_changed)
    if change != last:
        _record_change(cache, name, change)
    if changed or change.has_changed:
        return f"{changed[0] if changed else 'the URL of a requirement'} has changed"
    if unread := [old.url for old in now if old not in answered]:
        return f"{unread[0]}, which cannot be read in time, may have changed"
    return ""


def note_fetched(request: Request, built: Validators | None, fetched: Validators) -> None:
    """Record a change that a build saw first, as with --refresh, in case the build then fails."""
    if not built or not built.tarball or not fetched.tarball:
        return
    if built.tarball.sha256:
        has_changed = built.tarball.sha256 != fetched.tarball.sha256
    else:
        has_changed = differ(built.tarball, fetched.tarball)
    cache = Cache.of(request.settings)
    name = _tarball_record_name(request, built.tarball)
    if has_changed != _recall_change(cache, name).has_changed:
        _record_change(cache, name, ChangeRecord(has_changed))


def _is_settled(validators: TarballValidators) -> bool:
    """Whether the validators will differ for any other content.

    Last-Modified has whole seconds, so a very recent date may be reused for new content.
    """
    from email.utils import parsedate_to_datetime

    if validators.etag or isinstance(validators.modified, int):
        return True
    if validators.modified is None:
        return False
    try:
        modified = parsedate_to_datetime(validators.modified).timestamp()
    except (ValueError, OverflowError):
        return False
    return time.time() - modified > _SETTLED_SECONDS


def _known_to_match(then: TarballValidators, now: TarballValidators) -> bool:
    """Whether the validators prove the tarball unchanged. False if they are inconclusive."""
    if then.location != now.location or differ(then, now):
        return False
    return bool(then.etag and now.etag) or bool(then.modified and now.modified)


def differ(then: TarballValidators, now: TarballValidators) -> bool:
    """Whether the validators indicate a change. False if they are inconclusive."""
    if _known_to_differ(then.size, now.size):
        return True
    # One --tarball-id may stand for mirrors, whose ETags and dates say nothing about each other.
    if then.location != now.location:
        return False
    if then.etag and now.etag:
        return then.etag != now.etag
    return _known_to_differ(then.modified, now.modified)


def _known_to_differ(then: object, now: object) -> bool:
    return then is not None and now is not None and then != now
