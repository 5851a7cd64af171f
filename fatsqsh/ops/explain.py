"""Works out why a request misses, without changing the cache or marking an image as used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from fatsqsh.cache import events, failures
from fatsqsh.cache.catalog import keys_in, latest_slot, manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import NewerFormat, images_below, inspect
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.cache.inventory import Inventory
from fatsqsh.core.dockerfile import FILES_NOTE, Dockerfile
from fatsqsh.core.files import modified
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.request import Checkout, Request
from fatsqsh.ops.describing import INSTRUCTIONS, Difference, flatten, input_differences
from fatsqsh.slurm.control import job_state
from fatsqsh.slurm.submit import recorded_job
from fatsqsh.sources.inputs import change_since
from fatsqsh.sources.revision import changed_files
from fatsqsh.squashfs.superblock import ImageError

SOURCE_CONTENT = "source content"  # the difference between two checkouts, as two hashes


class KeyState(StrEnum):
    HIT = "hit"
    STALE = "stale"
    DAMAGED = "damaged"
    LAYERED = "layered"
    NEWER_FORMAT = "newer-format"
    BUILDING = "building"
    QUEUED = "queued"
    FAILED = "failed"
    PRUNED = "pruned"
    PURGED = "purged"
    ABSENT_INPUT = "absent-input"
    ABSENT = "absent"  # nothing is known of the key


class KeyFinding(NamedTuple):
    state: KeyState
    text: str
    time: float = 0  # 0 if the finding has no time


class Nearest(NamedTuple):
    key: str
    differences: list[Difference]
    files: list[str] | None = None  # in which its checkout differed, if that is known
    instruction: str | None = None  # the first of the Dockerfile that differs, with its line


class Explanation(NamedTuple):
    key: str
    state: KeyState
    findings: list[KeyFinding]  # about this key, the most important first
    nearest: Nearest | None  # the image whose inputs differ least; None if hit or stale
    now: float  # by the cache's clock


def explain(request: Request, cache: Cache) -> Explanation:
    findings = list(_absent_inputs(request))
    if cache.exists():
        findings += _findings_in_cache(request, cache)
    state = KeyState.ABSENT
    if findings:
        state = findings[0].state
    nearest = None
    if state not in (KeyState.HIT, KeyState.STALE):
        nearest = _nearest_image(request, cache)
    return Explanation(request.key, state, findings, nearest, cache.now())


def is_last_built_live(cache: Cache, checkout: Checkout) -> bool:
    """Whether the latest image of this checkout is a live one."""
    manifests = [manifest_of(cache, latest_slot(cache, key).name) for key in keys_in(cache)]
    ours = [one for one in manifests if flatten(one.inputs or {}).get("source") == checkout.path]
    latest = max(ours, key=lambda one: (one.built or "", one.is_live), default=None)
    return latest is not None and latest.is_live


def _absent_inputs(request: Request) -> Iterator[KeyFinding]:
    for file in request.missing_files():
        text = f"{file} does not exist, and a file's size and times are part of the key"
        yield KeyFinding(KeyState.ABSENT_INPUT, text)


def _findings_in_cache(request: Request, cache: Cache) -> list[KeyFinding]:
    image = _image_finding(request, cache)
    if image and image.state == KeyState.HIT:
        return [image]
    builder = _builder_finding(cache, request.key)
    failure = _remembered_failure(cache, request.key)
    findings = [image, builder, failure]
    last = _last_event(cache, request.key)
    if last and last.event == EventKind.FALLBACK:
        if not failure:
            text = f"the last caller fell back, with the cause {last.cause!r}"
            findings.append(KeyFinding(KeyState.FAILED, text, last.time))
    elif last and not image:
        findings.append(_removal_finding(last))
    return [finding for finding in findings if finding]


def _image_finding(request: Request, cache: Cache) -> KeyFinding | None:
    slot = latest_slot(cache, request.key)
    if not request.settings.layered and os.path.lexists(cache.image(request.key).path):
        slot = cache.image(request.key)
    if not os.path.lexists(slot.path):
        return None
    try:
        entry = inspect(slot)
        images_below(cache, entry)
    except NewerFormat:
        return KeyFinding(
            KeyState.NEWER_FORMAT, "a later release of fatsqsh wrote it; upgrade this one"
        )
    except (ImageError, OSError) as error:
        text = f"{slot.path} cannot be used: {error}. `fatsqsh build` replaces it"
        return KeyFinding(KeyState.DAMAGED, text)
    change = change_since(request, entry.stamp.validators)
    if change:
        text = f"{change} since it was built, so `build` builds it again"
        return KeyFinding(KeyState.STALE, text, modified(slot.path))
    if slot.is_layered and not request.settings.layered:
        text = (
            "it is there as layers: `run` and `srun` start it, and `build` only has to graft them"
        )
        return KeyFinding(KeyState.LAYERED, text, modified(slot.path))
    return KeyFinding(KeyState.HIT, f"it is there: {slot.path}", modified(slot.path))


def _builder_finding(cache: Cache, key: str) -> KeyFinding | None:
    holder = Inventory(cache).builds.get(key)
    if holder:
        return KeyFinding(KeyState.BUILDING, f"it is being built by {holder}", holder.since)
    job = recorded_job(cache, key)
    if not job:
        return None
    state = job_state(job.id, job.name)
    if not state or state.ended:
        return None
    return KeyFinding(KeyState.QUEUED, f"its builder job {job.id} is {state}", modified(job.log))


def _remembered_failure(cache: Cache, key: str) -> KeyFinding | None:
    failure = failures.recall(cache, key)
    if not failure:
        return None
    text = f"its build failed: {failure.reason} (log: {failure.log})"
    return KeyFinding(KeyState.FAILED, text, failure.time or 0)


def _last_event(cache: Cache, key: str) -> Event | None:
    """The key's last event other than a miss. Of two in one second, the one written later."""
    last = None
    for event in events.read(cache):
        if event.key != key or event.event in (EventKind.MISS, EventKind.JOB):
            continue
        if not last or event.time >= last.time:
            last = event
    return last


def _removal_finding(last: Event) -> KeyFinding:
    if last.event == EventKind.PRUNED:
        return KeyFinding(KeyState.PRUNED, f"it was pruned: {last.reason}", last.time)
    text = "something other than fatsqsh has removed it since its last use"
    return KeyFinding(KeyState.PURGED, text, last.time)


def _nearest_image(request: Request, cache: Cache) -> Nearest | None:
    """The image whose inputs differ least. The same checkout wins a tie, and then the newest."""
    wanted_key = request.key
    wanted_inputs = request.inputs()
    candidates = []
    directories = {}  # of each key's checkout
    for key in keys_in(cache):
        inputs = manifest_of(cache, latest_slot(cache, key).name).inputs
        if inputs and key != wanted_key:
            candidates.append(Nearest(key, input_differences(inputs, wanted_inputs)))
            directories[key] = flatten(inputs).get("source")

    def distance(candidate: Nearest) -> tuple[int, bool, int, float]:
        # "recipe packages" and "recipe setup" are two differences in one input. A profile is not
        # an input of its own: what it changes shows in the recipe.
        inputs = {difference.name.split()[0] for difference in candidate.differences}
        inputs.discard("profiles")
        built = modified(cache.manifest(latest_slot(cache, candidate.key).name))
        is_of_another = directories[candidate.key] != (request.checkout and request.checkout.path)
        items = sum(difference.size for difference in candidate.differences)
        return len(inputs), is_of_another, items, -built

    nearest = min(candidates, key=distance, default=None)
    if nearest is None:
        return None
    manifest = manifest_of(cache, latest_slot(cache, nearest.key).name)
    if request.checkout and manifest.revision:
        nearest = nearest._replace(files=changed_files(manifest.revision, request.checkout))
    if request.dockerfile:
        instruction = _first_changed(request.dockerfile, nearest.differences)
        nearest = nearest._replace(instruction=instruction)
    return nearest


def _first_changed(dockerfile: Dockerfile, differences: list[Difference]) -> str | None:
    """An instruction differs by its text, by the files that it names, or by a build argument."""
    by_name = {difference.name: difference for difference in differences}
    old = by_name[INSTRUCTIONS].old if INSTRUCTIONS in by_name else None
    for number, (line, text) in enumerate(dockerfile.instructions):
        text = mask_urls(text)
        keyword, _, rest = text.partition(" ")
        names = re.findall(r"(?<!\S)\w+", rest) if keyword.upper() == "ARG" else ()
        is_new = isinstance(old, list) and old[number : number + 1] != [text]
        if is_new or any(f"dockerfile ARG {name}" in by_name for name in names):
            return f"{dockerfile.name}:{line}: {text.splitlines()[0].partition(FILES_NOTE)[0]}"
    return None
