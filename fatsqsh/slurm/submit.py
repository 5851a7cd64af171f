"""`ensure`, with the build in a job of its own: one job for a key, however many ask."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.files import read_json, write_json
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import cluster_label
from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Request
from fatsqsh.model.result import Result, Status
from fatsqsh.resolve.freshness import FreshnessCheck
from fatsqsh.resolve.lookup import base_result, cache_of, fat_result
from fatsqsh.slurm import batch
from fatsqsh.slurm.control import cluster_name
from fatsqsh.slurm.follow import Job, follow
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure

_VISIBLE_SECONDS = 60  # for which NFS may remember that a file is not there


def submit(
    request: Request, builder: batch.Builder, timeout: float | None, for_step: bool = False
) -> Result:
    """With no `timeout` it does not wait. What a hit saves is counted by the job that runs, unless that is ours."""
    cache, waited = cache_of(request), 0 if for_step else math.inf
    submission = _Submission(request, cache, builder)
    try:
        found = submission.freshness.look() or submission.join_or_start()
        if isinstance(found, Entry):
            return fat_result(request, cache, Status.HIT, found, waited)
        if timeout is None:
            found.state()
            return base_result(request, cache)._replace(job=found.id)
        return fat_result(request, cache, *submission.wait_for(found, timeout), waited)
    except Exception as error:
        return base_result(request, cache, Failure.of(error))


def recorded_job(cache: Cache, key: str) -> Job | None:
    """The last builder of `key` on this cluster. It may have ended."""
    record = cache.with_timeout(partial(read_json, _record_path(cache, key)))
    if not str(record.get("job")).isdecimal():
        return None
    return Job(
        str(record["job"]),
        batch.job_name(key),
        cache.root / "logs" / os.path.basename(str(record.get("log"))),
    )


def _record_path(cache: Cache, key: str) -> Path:
    return cache.root / "logs" / f"{key}.{cluster_label(cluster_name())}.job"


class _Submission:
    def __init__(self, request: Request, cache: Cache, builder: batch.Builder) -> None:
        self.request, self.cache, self.builder = request, cache, builder
        self.freshness = FreshnessCheck(request, cache)
        self._started = False
        self._ended: Job | None = None

    def join_or_start(self) -> Job | Entry:
        cache, key = self.cache, self.request.key
        cache.with_timeout(cache.create)
        return self._look() or one_at_a_time(
            cache, f"submit-{key}", self.request.settings, self._look, self._start
        )

    def wait_for(self, job: Job, timeout: float) -> tuple[Status, Entry]:
        try:
            follow(job, self.cache, timeout)
        except Failure:
            with suppress(Failure):  # a job that did not go through `submit` may have built it
                if entry := self.freshness.look():
                    return Status.HIT, entry
            raise
        for _ in range(_VISIBLE_SECONDS):
            if entry := self.freshness.look():
                return Status.BUILT if self._started else Status.HIT, entry
            tasks.sleep(1)
        raise job.failure(
            Cause.SLURM,
            "has ended, but its image is not here; the cache must be on a shared file system",
        )

    def _look(self) -> Job | Entry | None:
        """The job first: in the other order, one that ends between the two looks would be missed."""
        job = recorded_job(self.cache, self.request.key)
        if job and job != self._ended:
            state = job.state()
            if not (state and state.ended):
                return job
            self._ended = job
        return self.freshness.look()

    def _start(self, claim: Claim) -> Job:
        cache, key = self.cache, self.request.key
        log = cache.new_log(key).with_suffix(".sbatch.log")
        cache.with_timeout(
            lambda: os.close(cache.open(log))
        )  # with the cache's modes, for the other callers
        job = Job(batch.start(self.request, self.builder, log), batch.job_name(key), log)
        self._started = True
        report.note(f"submitted the builder job {job.id} for {key}")
        cache.with_timeout(
            partial(write_json, cache, _record_path(cache, key), {"job": job.id, "log": log.name})
        )
        return job
