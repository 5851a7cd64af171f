"""Detects that a tarball or a requirement's URL has new content, and records the change.

Losing a record is safe: the tarball is read again, or a silent server counts as unchanged.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from fatsqsh.cache.directory import Cache, read_record, time_limited, write_record
from fatsqsh.core import tasks
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import TarballValidators, UrlVersion, Validators
from fatsqsh.core.records import to_json
from fatsqsh.core.request import Request, digest
from fatsqsh.portable.errors import Cause

T = TypeVar("T")

PROBE_SECONDS = 5
_SETTLED_SECONDS = 60


class ChangeRecord(NamedTuple):
    has_changed: bool = False
    validators: TarballValidators | None = None  # the tarball's, when it was last read


@time_limited
def _recall_change(cache: Cache, key: str, built: TarballValidators | Validators) -> ChangeRecord:
    with suppress(OSError):
        return read_record(ChangeRecord, cache.checksum(_record_name(key, built)))
    return ChangeRecord()


@time_limited
def _record_change(
    cache: Cache, key: str, built: TarballValidators | Validators, change: ChangeRecord
) -> None:
    with suppress(OSError):
        write_record(cache, cache.checksum(_record_name(key, built)), change)


def _record_name(key: str, built: TarballValidators | Validators) -> str:
    """The record is stored and named like a checksum, so that every release prunes it."""
    return digest(["sighting", key, to_json(built)])


def tarball_change(
    request: Request,
    built: TarballValidators,
    now: TarballValidators,
    read_sha256: Callable[[], str],
) -> str:
    """Describe the change since the build, or return "". `now` is empty if the server is silent."""
    cache = Cache.of(request.settings)
    last = _recall_change(cache, request.key, built)
    if _known_to_match(built, now):
        change = ChangeRecord()
    elif not differ(built, now):
        change = last  # the validators are inconclusive, so keep the recorded result
    elif not built.sha256 or _known_to_differ(built.size, now.size):
        change = ChangeRecord(has_changed=True)
    elif now == last.validators:
        change = last
    else:
        change = _compare_content(request, built, now, read_sha256)

    if change != last:
        _record_change(cache, request.key, built, change)
    if change.has_changed:
        return "the tarball has changed"
    return ""


def urls_change(request: Request, built: Sequence[UrlVersion], may_ask: bool) -> str:
    """Describe which requirement's URL has changed since the build, or return ""."""
    if not built:
        return ""
    cache = Cache.of(request.settings)
    record = Validators(urls=built)
    change = last = _recall_change(cache, request.key, record)
    changed = []
    if may_ask:
        from fatsqsh.sources.remote_versions import versions_now

        now = versions_now(request, built, PROBE_SECONDS)
        changed = [old.url for old in built if now.get(old, old.version) != old.version]
        if changed or len(now) == len(built):  # only a full set of answers can clear a change
            change = ChangeRecord(has_changed=bool(changed))
    if change != last:
        _record_change(cache, request.key, record, change)
    if change.has_changed:
        return f"{changed[0] if changed else 'the URL of a requirement'} has changed"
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
    if has_changed != _recall_change(cache, request.key, built.tarball).has_changed:
        _record_change(cache, request.key, built.tarball, ChangeRecord(has_changed))


def _compare_content(
    request: Request,
    built: TarballValidators,
    now: TarballValidators,
    read_sha256: Callable[[], str],
) -> ChangeRecord:
    """Compare hashes: some servers send a new date each time, and re-uploads may be identical."""
    timeout_failure = Failure(Cause.TIMEOUT, "no answer")
    try:
        sha256 = tasks.within(request.settings.build_timeout, timeout_failure, read_sha256)
    except (Failure, OSError):
        return ChangeRecord(has_changed=True)
    has_changed = sha256 != built.sha256
    if _is_settled(now):
        return ChangeRecord(has_changed, now)
    return ChangeRecord(has_changed)


def _is_settled(validators: TarballValidators) -> bool:
    """Last-Modified has whole seconds, so a very recent date may be reused for new content."""
    from email.utils import parsedate_to_datetime

    if validators.etag or not isinstance(validators.modified, str):
        return True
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


def ask_briefly(ask: Callable[[], T]) -> T | None:
    """Return `ask()`, or None on failure or timeout, so that a slow server cannot stall a hit."""
    try:
        return tasks.within(PROBE_SECONDS, Failure(Cause.TIMEOUT, "no answer"), ask)
    except Failure:
        return None
