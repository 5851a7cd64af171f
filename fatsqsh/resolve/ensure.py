"""The whole protocol: hit, lock, look again, build, publish, fall back."""

from __future__ import annotations

import os
import time

from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer, Status
from fatsqsh.resolve.freshness import FreshnessCheck
from fatsqsh.resolve.lookup import base_result, fat_result
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.support.errors import Failure


def ensure(request: Request) -> Answer:
    """The fat image, built if nobody has built it. Whatever goes wrong, the base."""
    cache = Cache.of(request.settings)
    began = time.monotonic()
    try:
        status, entry = _find_or_build(request, cache)
        return fat_result(request, cache, status, entry, waited=time.monotonic() - began)
    except Exception as error:
        return base_result(request, cache, Failure.of(error))


def _find_or_build(request: Request, cache: Cache) -> tuple[Status, Entry]:
    freshness = FreshnessCheck(request, cache)

    def look() -> tuple[Status, Entry] | None:
        if entry := freshness.look():
            return Status.HIT, entry
        return None

    def build(claim: Claim) -> tuple[Status, Entry]:
        from fatsqsh.bake.bake import bake

        return Status.BUILT, bake(request, claim, replaces=freshness.outdated)

    if hit := look():
        return hit
    keep_snapshot(request)
    here = os.uname().machine
    if request.arch != here:
        raise Failure(
            Cause.ARCHITECTURE,
            f"this {here} node cannot build for {request.arch}; use `fatsqsh submit`",
        )
    cache.create()
    return one_at_a_time(cache, request.key, look, build)
