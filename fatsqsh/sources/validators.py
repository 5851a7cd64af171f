"""Notices a tarball or a tag that has changed under its name."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from fatsqsh.cache import sightings
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.sightings import Sighting
from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import TarballValidators, Validators
from fatsqsh.model.request import Request
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure

T = TypeVar("T")

PROBE_SECONDS = 5
_SETTLED_SECONDS = 60


def tarball_change(
    request: Request,
    built: TarballValidators,
    now: TarballValidators,
    read_sha256: Callable[[], str],
) -> str:
    """In words, if the tarball is not the one that was built. `now` is blank without an answer."""
    cache = Cache.of(request.settings)
    last = sightings.recall(cache, request.key, built)
    if _match(built, now):
        sighting = Sighting()
    elif not differ(built, now):
        sighting = last  # nothing new is known, so a change that has been seen stands
    elif not built.sha256 or _known_to_differ(built.size, now.size):
        sighting = Sighting(has_changed=True)
    elif now == last.validators:
        sighting = last
    else:
        sighting = _compare_content(request, built, now, read_sha256)

    if sighting != last:
        sightings.note(cache, request.key, built, sighting)
    if sighting.has_changed:
        return "the tarball has changed"
    return ""


def note_fetched(request: Request, built: Validators | None, fetched: Validators) -> None:
    """A build may be the first to see a change, as with --refresh, and then fail."""
    if not built or not built.tarball or not fetched.tarball:
        return
    if built.tarball.sha256:
        has_changed = built.tarball.sha256 != fetched.tarball.sha256
    else:
        has_changed = differ(built.tarball, fetched.tarball)
    cache = Cache.of(request.settings)
    if has_changed != sightings.recall(cache, request.key, built.tarball).has_changed:
        sightings.note(cache, request.key, built.tarball, Sighting(has_changed))


def _compare_content(
    request: Request,
    built: TarballValidators,
    now: TarballValidators,
    read_sha256: Callable[[], str],
) -> Sighting:
    """Some servers date every answer anew, and an upload may repeat the same bytes."""
    late = Failure(Cause.TIMEOUT, "no answer")
    try:
        sha256 = tasks.within(request.settings.build_timeout, late, read_sha256)
    except (Failure, OSError):
        return Sighting(has_changed=True)
    has_changed = sha256 != built.sha256
    if _is_settled(now):
        return Sighting(has_changed, now)
    return Sighting(has_changed)


def _is_settled(validators: TarballValidators) -> bool:
    """A date counts whole seconds, so a very recent one may yet be given to other content."""
    from email.utils import parsedate_to_datetime

    if validators.etag or not isinstance(validators.modified, str):
        return True
    try:
        modified = parsedate_to_datetime(validators.modified).timestamp()
    except (ValueError, OverflowError):
        return False
    return time.time() - modified > _SETTLED_SECONDS


def _match(then: TarballValidators, now: TarballValidators) -> bool:
    """False also where it cannot be known."""
    if then.location != now.location or differ(then, now):
        return False
    return bool(then.etag and now.etag) or bool(then.modified and now.modified)


def differ(then: TarballValidators, now: TarballValidators) -> bool:
    """False also where it cannot be known."""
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
    """A server's answer, or None. A hit is not kept waiting by one that is slow or down."""
    try:
        return tasks.within(PROBE_SECONDS, Failure(Cause.TIMEOUT, "no answer"), ask)
    except Failure:
        return None
