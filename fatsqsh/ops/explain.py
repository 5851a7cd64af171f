"""Works out why a request misses. It changes nothing, and does not count as a use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from fatsqsh.cache import events, failures
from fatsqsh.cache.catalog import keys_in, manifest_of
from fatsqsh.cache.claim import describe
from fatsqsh.cache.entry import NewerFormat, inspect
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import Cache, modified
from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request
from fatsqsh.ops.compare import Difference, input_differences
from fatsqsh.slurm.control import job_state
from fatsqsh.slurm.submit import recorded_job
from fatsqsh.sources.upstream import change_since
from fatsqsh.squashfs.superblock import ImageError


class Finding(NamedTuple):
    state: str  # hit, stale, damaged, newer-format, building, queued, failed, pruned, purged or absent-input
    text: str
    time: float = 0


class Nearest(NamedTuple):
    key: str
    differences: list[Difference]


def findings(request: Request, cache: Cache) -> Iterator[Finding]:
    """What is known of this very key, the most telling first."""
    key = request.key
    for file in (request.base, request.tarball):
        if (
            isinstance(file, LocalFile)
            and not file.state
            and not (file is request.tarball and request.tarball_id)
        ):
            yield Finding(
                "absent-input",
                f"{file} does not exist, and a file's size and times are part of the key",
            )
    if not cache.exists():
        return
    image = _image(request, cache)
    if image:
        yield image
        if image.state == "hit":
            return
    if (holder := Inventory(cache).builds.get(key)) is not None:
        yield Finding(
            "building", f"it is being built by {describe(holder)}", holder.get("since", 0)
        )
    elif (
        (job := recorded_job(cache, key))
        and (state := job_state(job.id, job.name))
        and not state.ended
    ):
        yield Finding("queued", f"its builder job {job.id} is {state}", modified(job.log))
    if failure := failures.recall(cache, key):
        yield Finding(
            "failed",
            f"its build failed: {failure['reason']} (log: {failure.get('log')})",
            failure["time"],
        )
    history = [
        event for event in events.read(cache) if event["key"] == key and event["event"] != "miss"
    ]
    last = max(reversed(history), key=lambda event: event["time"], default=None)
    if last and last["event"] == "fallback" and not failure:
        yield Finding(
            "failed",
            f"the last caller fell back, with the cause {last.get('cause')!r}",
            last["time"],
        )
    elif last and last["event"] == "pruned" and not image:
        yield Finding("pruned", f"it was pruned: {last.get('reason')}", last["time"])
    elif last and last["event"] in ("hit", "built") and not image:
        yield Finding(
            "purged", "something other than fatsqsh has removed it since its last use", last["time"]
        )


def nearest(request: Request, cache: Cache) -> Nearest | None:
    """The image whose inputs differ least. Of several, the newest."""
    wanted = request.inputs()
    known = (
        (key, manifest_of(cache, key).get("inputs")) for key in keys_in(cache) if key != request.key
    )
    candidates = [
        Nearest(key, input_differences(inputs, wanted)) for key, inputs in known if inputs
    ]

    def distance(candidate: Nearest) -> tuple[int, int, float]:
        inputs = {difference.name.split()[0] for difference in candidate.differences} - {"profiles"}
        return len(inputs), len(candidate.differences), -modified(cache.manifest(candidate.key))

    return min(candidates, key=distance, default=None)


def _image(request: Request, cache: Cache) -> Finding | None:
    slot = cache.image(request.key)
    if not os.path.lexists(slot.path):
        return None
    try:
        entry = inspect(slot)
    except NewerFormat:
        return Finding("newer-format", "a later release of fatsqsh wrote it; upgrade this one")
    except (ImageError, OSError) as error:
        return Finding(
            "damaged", f"{slot.path} cannot be used: {error}. `fatsqsh build` replaces it"
        )
    if change := change_since(request, cache, entry.stamp.get("validators", {})):
        return Finding(
            "stale", f"{change} since it was built, so `build` builds it again", modified(slot.path)
        )
    return Finding("hit", f"it is there: {slot.path}", modified(slot.path))
