"""`ensure`, with the build in a job of its own: one job for a key, however many ask."""

from __future__ import annotations

import math
from contextlib import suppress

from fatsqsh.cache import jobs
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Cache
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
    recorded = jobs.recall(cache, key, cluster_name())
    if not recorded:
        return None
    return Job(recorded.id, batch.job_name(key), recorded.log)


class _Submission:
    def __init__(self, request: Request, cache: Cache, builder: batch.Builder) -> None:
        self.request, self.cache, self.builder = request, cache, builder
        self.freshness = FreshnessCheck(request, cache)
        self._started = False
        self._ended: Job | None = None

    def join_or_start(self) -> Job | Entry:
        cache, key = self.cache, self.request.key
        cache.create()
        return self._look() or one_at_a_time(cache, f"submit-{key}", self._look, self._start)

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
        log = jobs.create_log(cache, key)
        job = Job(batch.start(self.request, self.builder, log), batch.job_name(key), log)
        self._started = True
        report.note(f"submitted the builder job {job.id} for {key}")
        jobs.remember(cache, key, cluster_name(), jobs.BuilderJob(job.id, log))
        return job
