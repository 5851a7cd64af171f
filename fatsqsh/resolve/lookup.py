"""Answers from what the cache holds. This runs at the start of every job, so it imports little."""

from __future__ import annotations

import re

from fatsqsh.cache import events
from fatsqsh.cache.bases import Imports
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import find, lease_to_this_job
from fatsqsh.model.references import LocalFile, RegistryImage
from fatsqsh.model.request import Request
from fatsqsh.model.result import Result, Status
from fatsqsh.support import context, tasks
from fatsqsh.support.errors import Failure

_BOOKKEEPING_SECONDS = 2


def cache_of(request: Request) -> Cache:
    return Cache.of(request.settings)


def lookup(request: Request) -> Result:
    """The fat image if it is there, else the base. It never builds, waits, locks or uses the network."""
    cache = cache_of(request)
    try:
        entry = find(cache, request.key)
    except Exception as error:
        return base_result(request, cache, Failure.of(error))
    return fat_result(request, cache, Status.HIT, entry) if entry else base_result(request, cache)


def fat_result(
    request: Request, cache: Cache, status: Status, entry: Entry, waited: float = 0
) -> Result:
    """`status` is hit or built. The time for which the caller `waited` is taken off what a hit saved."""

    def keep_books() -> None:
        lease_to_this_job(cache, request.key)
        saved = (
            round(max(0, (entry.stamp.install_seconds or 0) - waited), 1)
            if status == Status.HIT
            else 0
        )
        events.record(cache, _event(status, request.key)._replace(image=entry.id, saved=saved))

    with tasks.Task(keep_books, grace=_BOOKKEEPING_SECONDS):
        return Result(status, request.key, str(entry.path))


def base_result(request: Request, cache: Cache, failure: Failure | None = None) -> Result:
    """A miss, or with `failure` a fallback. It needs nothing of the cache, and waits only briefly for it."""
    images = [base_name(request.base)]
    status = Status.FALLBACK if failure else Status.MISS

    def consult() -> None:
        if isinstance(request.base, RegistryImage) and (
            best := Imports(cache, request.base, request.arch).best()
        ):
            images.append(str(best.slot.path))
            lease_to_this_job(cache, best.slot.name)
        event = _event(status, request.key)
        if failure:
            event = event._replace(cause=failure.cause)
        events.record(cache, event)

    with tasks.Task(consult, grace=_BOOKKEEPING_SECONDS):
        pass
    return Result(status, request.key, images[-1], failure)


def base_name(base: LocalFile | RegistryImage) -> str:
    return base.path if isinstance(base, LocalFile) else base.for_pyxis()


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
