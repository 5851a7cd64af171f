"""Tells which images and which code a Slurm job had."""

from __future__ import annotations

from typing import NamedTuple

from fatsqsh.cache import events
from fatsqsh.cache.catalog import latest_slot, manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.events import KEPT_DAYS
from fatsqsh.cache.parts import Part, in_each_part
from fatsqsh.cache.patches import patch_path
from fatsqsh.core.build_records import Revision
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import Manifest
from fatsqsh.ops.describing import Description, describe


class JobUse(NamedTuple):
    """An answer that a Slurm job got."""

    job: str
    key: str
    build: str | None  # None if the job got the base
    time: float
    revision: Revision | None = None


def uses_by_job(cache: Cache, job: str) -> tuple[Part, list[JobUse]]:
    """The earliest comes first. `job` is a job's id, an array's, or one task's such as 1234_7."""
    for part, uses in in_each_part(cache, lambda part: _uses_in(part, job.strip())).items():
        if uses:
            return part, uses
    advice = f"jobs are remembered for {KEPT_DAYS} days"
    raise Failure(Cause.MISSING, f"{cache.directory} has no record of job {job}; {advice}")


def _uses_in(cache: Cache, job: str) -> list[JobUse]:
    """A live job's steps may each have had other code, so each revision is a use of its own."""
    uses: dict[tuple[str, str, str | None], dict[Revision | None, JobUse]] = {}
    for event in events.read(cache):
        task = event.array_task or ""
        if event.job and job in (event.job, task, task.partition("_")[0]):
            use = JobUse(task or event.job, event.key, event.image, event.time, event.revision)
            uses.setdefault((use.job, use.key, use.build), {})[use.revision] = use
    found: list[JobUse] = []
    for by_revision in uses.values():
        unrecorded = by_revision.pop(None, None)
        found += by_revision.values()
        if unrecorded and not by_revision:  # as by `fatsqsh build` in a job's script
            manifest = manifest_of(cache, latest_slot(cache, unrecorded.key).name)
            found.append(unrecorded._replace(revision=manifest.revision_of_its_code))
    return sorted(found, key=lambda use: use.time)


def describe_job(cache: Cache, use: JobUse) -> Description:
    """A job that fell back has a revision, though the cache never had its image."""
    try:
        description = describe(cache, use.key)
    except Failure:
        description = Description(use.key, cache.image(use.key).path, 0, Manifest(), {}, True)
    return description._replace(revision=use.revision)


def read_patch(cache: Cache, key: str, revision: Revision | None) -> bytes:
    """Empty if the checkout had no uncommitted changes."""
    if not revision or not revision.commit:
        advice = "a live entry has one for each job: give --job"
        raise Failure(Cause.MISSING, f"no git commit is known for {key}; {advice}")
    if not revision.dirty:
        return b""
    changes = f"the uncommitted changes to {revision.commit}"
    if not revision.patch:
        why = "they were over 4 MiB, the checkout was another user's, or the cache failed"
        raise Failure(Cause.MISSING, f"{changes} were not kept: {why}")
    try:
        return patch_path(cache, key, revision.patch).read_bytes()
    except PermissionError:
        raise Failure(Cause.MISSING, f"only their own user can read {changes}") from None
    except FileNotFoundError:
        advice = f"they are kept for {KEPT_DAYS} days, or while the key is pinned"
        raise Failure(Cause.MISSING, f"{changes} are gone; {advice}") from None
