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
from fatsqsh.model.result import Answer, Status
from fatsqsh.resolve.freshness import FreshnessCheck
from fatsqsh.resolve.lookup import base_result, fat_result
from fatsqsh.slurm import batch
from fatsqsh.slurm.control import cluster_name
from fatsqsh.slurm.follow import Job, follow
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure

# NFS may remember for this long that a file is not there, and so hide a new image.
_NEGATIVE_CACHE_SECONDS = 60


def submit(
    request: Request, builder: batch.Builder, timeout: float | None, for_step: bool = False
) -> Answer:
    """With no `timeout` it does not wait for the builder.

    `for_step` says that the caller goes on to run the image itself.
    """
    cache = Cache.of(request.settings)
    # The job that runs the image counts the time that a hit saves. So that it is not counted twice,
    # any other caller reports an endless wait, which leaves no saving.
    waited = math.inf
    if for_step:
        waited = 0
    submission = _Submission(request, cache, builder)
    try:
        found = submission.freshness.look() or submission.join_or_start()
        if isinstance(found, Entry):
            return fat_result(request, cache, Status.HIT, found, waited)
        if timeout is None:
            found.state()  # raises if the job can never start
            return base_result(request, cache)._replace(job=found.id)
        status, entry = submission.wait_for(found, timeout)
        return fat_result(request, cache, status, entry, waited)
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
        self.request = request
        self.cache = cache
        self.builder = builder
        self.freshness = FreshnessCheck(request, cache)
        self._status = Status.HIT  # BUILT for the one caller that submits the job
        self._ended: Job | None = None  # Slurm need not be asked about this one again

    def join_or_start(self) -> Job | Entry:
        """The builder to wait for, or the image if it has appeared meanwhile."""
        self.cache.create()
        found = self._look()
        if found:
            return found
        return one_at_a_time(self.cache, f"submit-{self.request.key}", self._look, self._start)

    def wait_for(self, job: Job, timeout: float) -> tuple[Status, Entry]:
        try:
            follow(job, self.cache, timeout)
        except Failure:
            # A job that did not go through `submit` may have built the image meanwhile.
            with suppress(Failure):
                entry = self.freshness.look()
                if entry:
                    return Status.HIT, entry
            raise
        for _ in range(_NEGATIVE_CACHE_SECONDS):
            entry = self.freshness.look()
            if entry:
                return self._status, entry
            tasks.sleep(1)
        advice = "the cache must be on a shared file system"
        raise job.failure(Cause.SLURM, f"has ended, but its image is not here; {advice}")

    def _look(self) -> Job | Entry | None:
        # The job comes first. In the other order, one that ended between the two looks would be
        # missed together with its image, and a second builder would be submitted.
        return self._active_job() or self.freshness.look()

    def _active_job(self) -> Job | None:
        """A job counts as active also when the controller does not answer."""
        job = recorded_job(self.cache, self.request.key)
        if job is None or job == self._ended:
            return None
        state = job.state()
        if state and state.ended:
            self._ended = job
            return None
        return job

    def _start(self, claim: Claim) -> Job:
        key = self.request.key
        log = jobs.create_log(self.cache, key)
        job_id = batch.start(self.request, self.builder, log)
        self._status = Status.BUILT
        report.note(f"submitted the builder job {job_id} for {key}")
        jobs.remember(self.cache, key, cluster_name(), jobs.BuilderJob(job_id, log))
        return Job(job_id, batch.job_name(key), log)
