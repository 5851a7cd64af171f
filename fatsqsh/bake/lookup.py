"""Answers from what the cache holds. This runs at the start of every job, so it imports little."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.cache import events, snapshots
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.cache.marks import find, find_build, lease_to_this_job, use
from fatsqsh.core import context, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.records import Record
from fatsqsh.core.request import Answer, Request, Status
from fatsqsh.sources.checkout import snapshot_slot
from fatsqsh.sources.inputs import RegistryBase, base_source, change_since

_BOOKKEEPING_SECONDS = 2
_QUESTION_SECONDS = 2


class _StepAnswer(Record):
    """What the first node of a step has found. Without a build, it is the base."""

    slot: str = ""
    build: str = ""


class Found(NamedTuple):
    hit: Entry | None = None
    stale: Entry | None = None  # the image that a build would replace


def look(request: Request, cache: Cache) -> Found:
    """The one check for a hit: the key has a whole image, and no input has changed since."""
    entry = find(cache, request.key, request.settings.layered)
    if entry is None or entry.id == request.stale_build:
        return Found(stale=entry)
    if change := change_since(request, entry.stamp.validators):
        report.note(f"{change} since {request.key} was built")
        return Found(stale=entry)
    return Found(hit=entry)


def lookup(request: Request) -> Answer:
    """The cached image, or else the base. Never builds or locks, and asks servers only briefly."""
    request = _in_a_hurry(request)
    cache = Cache.of(request.settings)
    try:
        if entry := look(request, cache).hit:
            return baked_answer(request, cache, Status.HIT, entry)
    except Exception as error:
        return base_answer(request, cache, Failure.of(error))
    return base_answer(request, cache)


def lookup_for_step(request: Request) -> Answer:
    """Like `lookup`, but all the nodes of a job step get what the first of them has found."""
    from fatsqsh.cache.step_answers import numbered, once_per_step

    cache = Cache.of(request.settings)
    own_answer = None

    def ask() -> _StepAnswer:
        nonlocal own_answer
        own_answer = lookup(request)
        return _StepAnswer(own_answer.slot, own_answer.build)

    try:
        seconds = _QUESTION_SECONDS + cache.timeout
        question = numbered(cache, request.key)
        first = once_per_step(cache, question, _StepAnswer, ask, seconds)
    except Failure as failure:
        return own_answer or base_answer(request.taken_offline(), cache, failure)
    status = Status.HIT if first.build else Status.MISS
    announced = Answer(status, request.key, slot=first.slot, build=first.build)
    return own_answer or take_over(request, announced)


def take_over(request: Request, decided: Answer) -> Answer:
    """Check, on a job's node, the answer that `fatsqsh srun` or another node has got.

    The result is that same build or else a fallback, never an earlier image.
    """
    request = request.taken_offline()
    cache = Cache.of(request.settings)
    try:
        if not decided.is_baked:
            if entry := _built_from_snapshot(request, cache, decided):
                return baked_answer(request, cache, Status.HIT, entry)
            return base_answer(request, cache)._replace(status=decided.status)
        entry = find_build(cache, decided.slot, decided.build)
    except Exception as error:
        return base_answer(request, cache, Failure.of(error))
    if entry is None:
        message = f"the image of {decided.key} has been removed or damaged since the job was made"
        return base_answer(request, cache, Failure(Cause.FILESYSTEM, message))
    return baked_answer(request, cache, Status.HIT, entry)


def _built_from_snapshot(request: Request, cache: Cache, decided: Answer) -> Entry | None:
    """A build removes its checkout's snapshot, so a queued fallback has to take that build."""
    if not decided.snapshot_slot or snapshots.find(cache, request.snapshot_name):
        return None
    return look(request.as_layered(), cache).hit


def _in_a_hurry(request: Request) -> Request:
    """A job waits for a lookup, so its questions get little time, and none with --sha256."""
    if request.sha256:
        return request.taken_offline()
    seconds = min(_QUESTION_SECONDS, request.settings.network_timeout)
    settings = request.settings._replace(network_timeout=seconds, build_timeout=seconds)
    return request._replace(settings=settings)


def baked_answer(
    request: Request, cache: Cache, status: Status, entry: Entry, waited: float = 0
) -> Answer:
    """The answer for a hit or a build. `waited` is subtracted from the time that a hit saved."""

    def lease_and_record() -> None:
        lease_to_this_job(cache, request.key)
        saved = 0.0
        if status is Status.HIT:
            saved = round(max(0, (entry.stamp.install_seconds or 0) - waited), 1)
        event = event_of_job(EventKind(status), request.key)
        events.record(cache, replace(event, image=entry.id, saved=saved))

    with tasks.Task(lease_and_record, grace=_BOOKKEEPING_SECONDS):
        slot = cache.stack(request.key).name if entry.below else request.key
        return Answer(
            status,
            request.key,
            replaced=entry.stamp.replaced or (),
            slot=slot,
            build=entry.id,
            stack=[str(path) for path in (*entry.below, entry.path)],
        )


def base_answer(request: Request, cache: Cache, failure: Failure | None = None) -> Answer:
    """The answer for a miss, or with `failure` a fallback. Waits only briefly for the cache."""
    snapshot = snapshot_slot(request)
    image = request.base.address
    slot = ""
    status = Status.FALLBACK if failure else Status.MISS
    base = base_source(request)
    if isinstance(base, RegistryBase):
        base.check_import()

    def find_base_and_record() -> None:
        nonlocal image, slot
        if isinstance(base, RegistryBase):
            image = base.imported_or_address()
        with suppress(OSError):  # there may be no cache
            slot = _keep_if_cached(cache, image)
        event = event_of_job(EventKind(status), request.key)
        if failure:
            event = replace(event, cause=failure.cause)
        events.record(cache, event)

    with tasks.Task(find_base_and_record, grace=_BOOKKEEPING_SECONDS):
        pass
    return Answer(status, request.key, image, failure, slot=slot, snapshot_slot=snapshot)


def _keep_if_cached(cache: Cache, image: str) -> str:
    """If the base is in the cache (an import or a fat image), lease it and name its slot."""
    slot = cache.slot_at(image)
    if slot is None:
        return ""
    use(cache, slot)
    lease_to_this_job(cache, slot.name)
    return slot.name


def event_of_job(kind: EventKind, key: str) -> Event:
    """An event with the caller's Slurm job, if it has one."""

    def count(name: str) -> int:
        match = re.search(r"[0-9]{1,9}$", context.environ().get(name, ""))
        return int(match[0]) if match else 0

    event = Event.now(kind, key)
    job = context.environ().get("SLURM_JOB_ID")
    if not job:
        return event
    gpus = count("SLURM_GPUS") or count("SLURM_GPUS_ON_NODE") * (count("SLURM_NNODES") or 1)
    array = [context.environ().get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return replace(event, job=job[:20], gpus=gpus, array_task="_".join(array).strip("_") or None)
