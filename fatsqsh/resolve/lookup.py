"""Answers from what the cache holds. This runs at the start of every job, so it imports little."""

from __future__ import annotations

import re
from contextlib import suppress

from fatsqsh.cache import events
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import find, lease_to_this_job, use
from fatsqsh.cache.supports import supporting_slots
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer, Status
from fatsqsh.sources import base_source
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.support import context, tasks
from fatsqsh.support.errors import Failure

_BOOKKEEPING_SECONDS = 2


def lookup(request: Request) -> Answer:
    """What is baked, or else the base. It never builds, waits, locks or uses the network."""
    cache = Cache.of(request.settings)
    try:
        entry = find(cache, request.key, request.settings.layered)
    except Exception as error:
        return base_result(request, cache, Failure.of(error))
    if entry is None:
        return base_result(request, cache)
    return fat_result(request, cache, Status.HIT, entry)


def fat_result(
    request: Request, cache: Cache, status: Status, entry: Entry, waited: float = 0
) -> Answer:
    """A hit or a build. The time that the caller `waited` is taken off what a hit saved."""

    def keep_books() -> None:
        # Releases that know no layered entries spare a layer only for a lease of its own.
        for name in [request.key, *supporting_slots(entry)]:
            lease_to_this_job(cache, name)
        saved = 0.0
        if status is Status.HIT:
            saved = round(max(0, (entry.stamp.install_seconds or 0) - waited), 1)
        events.record(cache, _event(status, request.key)._replace(image=entry.id, saved=saved))

    with tasks.Task(keep_books, grace=_BOOKKEEPING_SECONDS):
        replaced = entry.stamp.replaced or ()
        answer = Answer(status, request.key, str(entry.path), replaced=replaced, slot=request.key)
        if not entry.below:
            return answer
        layers = [str(path) for path in (*entry.below, entry.path)]
        answer = answer._replace(image=layers[0], layers=layers, slot=cache.stack(request.key).name)
        if keep_snapshot(request):  # a plain pyxis line installs from it
            answer = answer._replace(snapshot_slot=cache.snapshot(request.key).name)
        return answer


def base_result(request: Request, cache: Cache, failure: Failure | None = None) -> Answer:
    """A miss, or with `failure` a fallback. It waits only briefly for the cache."""
    snapshot_slot = ""
    if keep_snapshot(request):
        snapshot_slot = cache.snapshot(request.key).name
    image = request.base.address
    slot = ""
    status = Status.FALLBACK if failure else Status.MISS

    def consult() -> None:
        nonlocal image, slot
        image = base_source(request).for_fallback([])["FATSQSH_IMAGE"]
        with suppress(OSError):  # there may be no cache
            slot = _keep_if_cached(cache, image)
        event = _event(status, request.key)
        if failure:
            event = event._replace(cause=failure.cause)
        events.record(cache, event)

    with tasks.Task(consult, grace=_BOOKKEEPING_SECONDS):
        pass
    return Answer(status, request.key, image, failure, slot=slot, snapshot_slot=snapshot_slot)


def _keep_if_cached(cache: Cache, image: str) -> str:
    """The name of the slot that holds a base, if any does: it is an import, or a fat image."""
    slot = cache.slot_at(image)
    if slot is None:
        return ""
    use(cache, slot)
    lease_to_this_job(cache, slot.name)
    return slot.name


def _event(status: Status, key: str) -> Event:
    def count(name: str) -> int:
        match = re.search(r"[0-9]{1,9}$", context.environ().get(name, ""))
        return int(match[0]) if match else 0

    event = Event.now(EventKind(status), key)
    job = context.environ().get("SLURM_JOB_ID")
    if not job:
        return event
    gpus = count("SLURM_GPUS") or count("SLURM_GPUS_ON_NODE") * (count("SLURM_NNODES") or 1)
    return event._replace(job=job[:20], gpus=gpus)
