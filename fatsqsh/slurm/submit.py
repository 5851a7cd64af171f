"""`ensure`, with the build in a job of its own: one job for a key, however many ask."""

from __future__ import annotations

import math
import time

from fatsqsh.cache import jobs, marks
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer, Status
from fatsqsh.resolve.freshness import FreshnessCheck
from fatsqsh.resolve.lookup import base_result, fat_result
from fatsqsh.slurm import batch
from fatsqsh.slurm.arrival import await_image
from fatsqsh.slurm.control import cancel, cluster_name, job_state
from fatsqsh.slurm.follow import CannotStart, Job, builder_failure, follow
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.support import report
from fatsqsh.support.errors import Failure

# Another caller's builder may fail for reasons of its own, such as a login or a time limit, so we
# try again. But if all fail alike, the last of a crowd must not wait for one builder for each.
_MOST_BUILDERS = 3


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
        status, found = submission.resolve(timeout)
        if isinstance(found, Entry):
            return fat_result(request, cache, status, found, waited)
        return base_result(request, cache)._replace(job=found.id)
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
        self._own: Job | None = None  # the last that this caller submitted
        self._dismissed: set[Job] = set()  # Slurm need not be asked about these again
        self._with_default_time = not builder.has_time_limit
        self._has_seen_change = False

    def resolve(self, timeout: float | None) -> tuple[Status, Job | Entry]:
        """The image, or with no `timeout` the builder that is to make it."""
        entry = self.freshness.look()
        if entry:
            return Status.HIT, entry
        keep_snapshot(self.request)
        began = time.monotonic()
        builders_left = _MOST_BUILDERS
        while True:
            job = self.join_or_start()
            if isinstance(job, Entry):
                return Status.HIT, job
            builders_left -= 1
            try:
                if timeout is None:
                    job.state()  # raises if the job can never start
                    return Status.MISS, job
                return self._wait_for(job, timeout - int(time.monotonic() - began))
            except Failure as failure:
                entry = self._after_failure(job, failure)
                if entry:
                    return Status.HIT, entry
                is_late = timeout is not None and time.monotonic() - began >= timeout
                if is_late or not builders_left or not self._may_do_better(job, failure):
                    raise
                report.note(f"{failure}; trying another builder")

    def join_or_start(self) -> Job | Entry:
        """The builder to wait for, or the image if it has appeared meanwhile."""
        self.cache.create()
        found = self._look()
        if found:
            return found
        return one_at_a_time(self.cache, f"submit-{self.request.key}", self._look, self._start)

    def _wait_for(self, job: Job, timeout: float) -> tuple[Status, Entry]:
        status = follow(job, self.cache, timeout)
        arrival = await_image(job, status, self.freshness)
        if job != self._own:
            if arrival.is_current:
                return Status.HIT, arrival.entry
        elif arrival.is_current or status is Status.HIT or self._has_seen_change:
            # Our own builder began after this call did, so its image is never older than the call.
            # That ends the chase after a URL that changes all the time.
            return status, arrival.entry
        self._has_seen_change = True
        raise builder_failure(job, Cause.CHANGED, "built from a base or tarball that has changed")

    def _after_failure(self, job: Job, failure: Failure) -> Entry | None:
        """A job that did not go through `submit` may have built the image meanwhile."""
        self._dismissed.add(job)
        if job == self._own and isinstance(failure, CannotStart):
            cancel(job.id)  # or it would stay in the queue, and so would the jobs that depend on it
        try:
            return self.freshness.look()
        except Failure:
            # The failure is remembered for this caller too, so another builder would fail alike.
            raise failure from None

    def _may_do_better(self, job: Job, failure: Failure) -> bool:
        if job != self._own or failure.cause is Cause.CHANGED:
            return True
        asks_too_much_time = isinstance(failure, CannotStart) and failure.state.asks_too_much_time
        if asks_too_much_time and self._with_default_time:
            self._with_default_time = False  # a QOS or an account allows less than the partition
            return True
        return False

    def _look(self) -> Job | Entry | None:
        # The job comes first. In the other order, one that ended between the two looks would be
        # missed together with its image, and a second builder would be submitted.
        return self._active_job() or self.freshness.look()

    def _active_job(self) -> Job | None:
        """A job counts as active also when the controller does not answer."""
        job = recorded_job(self.cache, self.request.key)
        if job is None or job in self._dismissed:
            return None
        state = job_state(job.id, job.name)
        if state and (state.ended or state.stuck):
            self._dismissed.add(job)
            return None
        return job

    def _start(self, claim: Claim) -> Job:
        key = self.request.key
        log = jobs.create_log(self.cache, key)
        job_id = batch.start(self.request, self.builder, log, self._with_default_time)
        self._own = Job(job_id, batch.job_name(key), log)
        report.note(f"submitted the builder job {job_id} for {key}")
        jobs.remember(self.cache, key, cluster_name(), jobs.BuilderJob(job_id, log))
        if keep_snapshot(self.request):
            marks.lease(self.cache, self.cache.snapshot(key).name, cluster_name(), job_id)
        return self._own
