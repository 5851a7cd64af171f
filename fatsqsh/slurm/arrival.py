"""Finds the image that a builder on another node has published."""

from __future__ import annotations

from typing import NamedTuple

from fatsqsh.cache.entry import Entry
from fatsqsh.cache.marks import find
from fatsqsh.guest.errors import Cause
from fatsqsh.model.result import Status
from fatsqsh.resolve.freshness import FreshnessCheck
from fatsqsh.slurm.follow import Followed, builder_failure
from fatsqsh.support import tasks

# NFS may remember for this long that a file is not there, and so hide a new image.
_NEGATIVE_CACHE_SECONDS = 60


class Arrival(NamedTuple):
    entry: Entry
    is_current: bool  # its base and tarball have not changed since the builder fetched them


def await_image(job: Followed, status: Status, freshness: FreshnessCheck) -> Arrival:
    """`status` is what the builder has reported."""
    request = freshness.request
    replaced_id = None
    if freshness.outdated and status is Status.BUILT:
        replaced_id = freshness.outdated.id
    for _ in range(_NEGATIVE_CACHE_SECONDS):
        entry = find(freshness.cache, request.key, request.settings.layered)
        if entry and entry.id != replaced_id:
            current = freshness.look()
            return Arrival(current or entry, is_current=current is not None)
        tasks.sleep(1)
    advice = "the cache must be on a shared file system"
    raise builder_failure(job, Cause.SLURM, f"has ended, but its image is not here; {advice}")
