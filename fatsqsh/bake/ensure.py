"""The whole protocol: hit, lock, look again, build, publish, fall back."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from fatsqsh.bake.lookup import baked_answer, base_answer, look
from fatsqsh.cache import failures
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.marks import find
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import Answer, Request, Status
from fatsqsh.core.units import show_duration
from fatsqsh.sources.checkout import keep_snapshot, require_storable
from fatsqsh.sources.inputs import change_since

if TYPE_CHECKING:
    from fatsqsh.bake.builder import Builder


def ensure(request: Request, builder: Builder | None = None) -> Answer:
    """Find the image, or build it if nobody has. On any failure, answer with the base.

    Without a `builder`, the steps run in containers of this node's runtime.
    """
    cache = Cache.of(request.settings)
    began = time.monotonic()
    try:
        status, entry = find_or_build(request, cache, builder)
        return baked_answer(request, cache, status, entry, waited=time.monotonic() - began)
    except Exception as error:
        return base_answer(request, cache, Failure.of(error))


def find_or_build(
    request: Request, cache: Cache, builder: Builder | None = None
) -> tuple[Status, Entry]:
    freshness = FreshnessCheck(request, cache)

    def look_again() -> tuple[Status, Entry] | None:
        if entry := freshness.look():
            return Status.HIT, entry
        return None

    def build(claim: Claim) -> tuple[Status, Entry]:
        from fatsqsh.bake.build import bake

        return Status.BUILT, bake(request, claim, replaces=freshness.outdated, builder=builder)

    if hit := look_again():
        return hit
    prepare_to_build(request, cache)
    here = os.uname().machine
    if request.arch != here:
        raise Failure(
            Cause.ARCHITECTURE,
            f"this {here} node cannot build for {request.arch}; use `fatsqsh submit`",
        )
    return one_at_a_time(cache, request.key, look_again, build)


def prepare_to_build(request: Request, cache: Cache) -> None:
    """Keep a checkout's snapshot, and decide who may read what `cache` stores from now on."""
    from fatsqsh.sources.readers import readers_of_inputs  # no hit needs these
    from fatsqsh.sources.revision import revision_of

    keep_snapshot(request)
    cache.create()
    if request.checkout:
        require_storable(cache, request.checkout)
        revision_of(request)
    cache.restrict(readers_of_inputs(cache, request))


class FreshnessCheck:
    def __init__(self, request: Request, cache: Cache) -> None:
        self.request = request
        self.cache = cache
        self.outdated: Entry | None = None  # the image that a build would replace
        self._first_look = True
        self._dismissed_failure: str | None = None

    def look(self) -> Entry | None:
        """Return an image that may be served, or None. Raises a remembered build failure."""
        try:
            if entry := self._current_image():
                return entry
            self.raise_remembered_failure()
            return None
        finally:
            self._first_look = False

    def request_for_builder(self) -> Request:
        """The request, naming the image rejected here so that a builder job rejects it too."""
        if self.outdated is None:
            return self.request
        return self.request._replace(stale_build=self.outdated.id)

    def _current_image(self) -> Entry | None:
        if self.request.settings.refresh and self._first_look:
            self.outdated = find(self.cache, self.request.key, self.request.settings.layered)
            return None
        found = look(self.request_for_builder(), self.cache)
        self.outdated = found.stale or self.outdated
        return found.hit

    def raise_remembered_failure(self) -> None:
        job = self.request.job
        if job and job.may_freeze and not self.request.settings.refresh:
            from fatsqsh.sources.live import raise_remembered_refusal

            raise_remembered_refusal(self.cache, self.request)
        record = failures.recall(self.cache, self.request.key)
        if not record or record.id == self._dismissed_failure:
            return
        self._dismissed_failure = record.id
        settings = self.request.settings
        age = self.cache.now() - (record.time or 0)
        # A failure that was recorded while we waited is fresh, whatever the clocks say.
        is_expired = self._first_look and (settings.refresh or age >= settings.retry_after)
        if is_expired or not settings.retry_after or not record.is_for(self.request):
            return
        if change_since(self.request, record.validators):
            return
        failure = Failure(
            Cause.REMEMBERED if record.cause is Cause.RECIPE else record.cause,
            f"this build failed {show_duration(age)} ago: {record.reason}. It is tried again after "
            f"--retry-after ({show_duration(settings.retry_after)}), or now with --refresh",
            record.output,
        )
        failure.log = record.log
        raise failure
