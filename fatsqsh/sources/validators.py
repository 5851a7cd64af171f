"""Notices a tarball or a tag that has changed under its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import TarballValidators
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure

T = TypeVar("T")

PROBE_SECONDS = 5
TARBALL_HAS_CHANGED = "the tarball has changed"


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
