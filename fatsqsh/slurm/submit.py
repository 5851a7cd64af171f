"""Gets an image, building it on a compute node: in one batch job per key, or in a job step.

Under `salloc` a step is used, because a batch job might wait for the nodes that the caller holds.
"""

from __future__ import annotations

import math
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.ensure import FreshnessCheck, prepare_to_build
from fatsqsh.bake.lookup import baked_answer, base_answer
from fatsqsh.cache import marks
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry
from fatsqsh.core import context, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import Answer, Request, Status
from fatsqsh.slurm.builder_job import (
    Builder,
    BuilderScript,
    builder_script,
    job_name,
    submit_builder_job,
)
from fatsqsh.slurm.control import Ending, JobState, cancel, cluster_name, job_state
from fatsqsh.slurm.follow import (
    BuilderJob,
    CannotStart,
    Job,
    await_image,
    builder_failure,
    create_job_log,
    follow,
    recall_job,
    remember_job,
)
from fatsqsh.sources.checkout import snapshot_slot

# Another caller's builder may fail because of that caller's login or time limit, so we try again.
# The limit keeps many callers from waiting through one failing builder each.
_MAX_BUILDERS = 3

_SCRIPT_VAR = "FATSQSH_BUILDER_SCRIPT"


def submit(
    request: Request, builder: Builder, timeout: float | None, for_step: bool = False
) -> Answer:
    """Get the image through a builder job. With no `timeout`, do not wait for the job.

    `for_step` says that the caller goes on to run the image itself.
    """
    cache = Cache.of(request.settings)
    # `stats` credits a hit's saved time to the job that runs the image. Any other caller records an
    # infinite wait, which cancels the saving, so that it is not counted twice.
    waited = math.inf
    if for_step:
        waited = 0
    submission = _Submission(request, cache, builder)
    try:
        status, found = submission.resolve(timeout)
        if isinstance(found, Entry):
            return baked_answer(request, cache, status, found, waited)
        return base_answer(request, cache)._replace(job=found.id)
    except Exception as error:
        return base_answer(request, cache, Failure.of(error))


def recorded_job(cache: Cache, key: str) -> Job | None:
    """The last builder job of `key` on this cluster, which may have ended."""
    recorded = recall_job(cache, key, cluster_name())
    if not recorded:
        return None
    return Job(recorded.id, job_name(key), recorded.log)


class _Submission:
    def __init__(self, request: Request, cache: Cache, builder: Builder) -> None:
        self.request = request
        self.cache = cache
        self.builder = builder
        self.freshness = FreshnessCheck(request, cache)
        self._submitted: Job | None = None  # the last job that this caller submitted
        self._dismissed: set[Job] = set()  # ended or stuck, so not queried again
        self._with_default_time = not builder.has_time_limit
        self._has_seen_change = False

    def resolve(self, timeout: float | None) -> tuple[Status, Job | Entry]:
        """The image, or with no `timeout` the builder that is to make it."""
        entry = self.freshness.look()
        if entry:
            return Status.HIT, entry
        prepare_to_build(self.request, self.cache)
        began = time.monotonic()
        builders_left = _MAX_BUILDERS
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
                if is_late or not builders_left or not self._is_worth_retrying(job, failure):
                    raise
                report.note(f"{failure}; trying another builder")

    def join_or_start(self) -> Job | Entry:
        """The builder to wait for, or the image if it has appeared meanwhile."""
        self.cache.create()
        found = self._find_job_or_image()
        if found:
            return found
        return one_at_a_time(
            self.cache, f"submit-{self.request.key}", self._find_job_or_image, self._submit
        )

    def _wait_for(self, job: Job, timeout: float) -> tuple[Status, Entry]:
        status = follow(job, self.cache, timeout)
        built = await_image(job, status, self.freshness)
        if job != self._submitted:
            if built.is_current:
                return Status.HIT, built.entry
        elif built.is_current or status is Status.HIT or self._has_seen_change:
            # A builder that we submitted began after this call, so its image is recent enough.
            # Accepting it avoids rebuilding again and again for a URL that keeps changing.
            return status, built.entry
        self._has_seen_change = True
        raise builder_failure(job, Cause.CHANGED, "built from a base or tarball that has changed")

    def _after_failure(self, job: Job, failure: Failure) -> Entry | None:
        """A job that did not go through `submit` may have built the image meanwhile."""
        self._dismissed.add(job)
        if job == self._submitted and isinstance(failure, CannotStart):
            cancel(job.id)  # else this job and its dependents would stay queued
        try:
            return self.freshness.look()
        except Failure:
            # The failure is remembered for this caller too, so another builder would fail alike.
            raise failure from None

    def _is_worth_retrying(self, job: Job, failure: Failure) -> bool:
        if failure.cause is Cause.NOT_LIVE:
            return False
        if job != self._submitted or failure.cause is Cause.CHANGED:
            return True
        asks_too_much_time = isinstance(failure, CannotStart) and failure.state.asks_too_much_time
        if asks_too_much_time and self._with_default_time:
            self._with_default_time = False  # a QOS or an account allows less than the partition
            return True
        return False

    def _find_job_or_image(self) -> Job | Entry | None:
        # Check the job first. In the other order, a job that ended between the two checks would be
        # missed together with its image, and a second builder would be submitted.
        return self._active_job() or self.freshness.look()

    def _active_job(self) -> Job | None:
        """The recorded builder job, unless Slurm says that it has ended or is stuck."""
        job = recorded_job(self.cache, self.request.key)
        if job is None or job in self._dismissed:
            return None
        state = job_state(job.id, job.name)
        if state and (state.ended or state.stuck):
            self._dismissed.add(job)
            return None
        return job

    def _submit(self, claim: Claim) -> Job:
        key = self.request.key
        log = create_job_log(self.cache, key)
        request = self.freshness.request_for_builder()
        job_id = submit_builder_job(request, self.builder, log, self._with_default_time)
        self._submitted = Job(job_id, job_name(key), log)
        report.note(f"submitted the builder job {job_id} for {key}")
        remember_job(self.cache, key, cluster_name(), BuilderJob(job_id, log))
        if snapshot := snapshot_slot(self.request):
            marks.lease(self.cache, snapshot, cluster_name(), job_id)
        return self._submitted


class _BuilderStep(NamedTuple):
    id: str  # of the job that the step runs in
    log: Path
    srun: subprocess.Popen[bytes]

    def state(self) -> JobState | None:
        status = self.srun.poll()
        if status is None:
            return None
        if status:
            return JobState(Ending.FAILED)
        return JobState(Ending.COMPLETED)


def is_off_the_nodes() -> bool:
    """Whether this process has an allocation but runs outside it, as `salloc`'s shell may."""
    return "SLURM_JOB_NODELIST" in context.environ() and "SLURMD_NODENAME" not in context.environ()


def build_in_allocation(request: Request, job: str, builder_command: Sequence[str]) -> Answer:
    """The fat image, built on a node of `job` if it is not cached. On failure, the base."""
    cache = Cache.of(request.settings)
    freshness = FreshnessCheck(request, cache)
    began = time.monotonic()
    try:
        entry = freshness.look()
        if entry:
            return baked_answer(request, cache, Status.HIT, entry)
        prepare_to_build(request, cache)
        log = create_job_log(cache, request.key)
        timeout = request.settings.lock_timeout + request.settings.build_timeout
        script = builder_script(freshness.request_for_builder(), builder_command, log)
        with _builder_step(script, job, log) as step:
            status = follow(step, cache, timeout)
        entry = await_image(step, status, freshness).entry
        return baked_answer(request, cache, status, entry, waited=time.monotonic() - began)
    except Exception as error:
        return base_answer(request, cache, Failure.of(error))


@contextmanager
def _builder_step(builder: BuilderScript, job: str, log: Path) -> Iterator[_BuilderStep]:
    command = ["srun", f"--jobid={job}", "--nodes=1", "--ntasks=1", "--overlap", "--mpi=none"]
    command += ["--export=ALL", "--job-name=fatsqsh"]
    command += ["/bin/sh", "-c", f'eval "${_SCRIPT_VAR}"']
    environment = builder.environment | {_SCRIPT_VAR: builder.script}
    with (
        open(log, "ab") as output,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as srun,
    ):
        try:
            yield _BuilderStep(job, log, srun)
        except BaseException:
            srun.terminate()
            raise
