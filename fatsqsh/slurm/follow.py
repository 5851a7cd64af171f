"""Records a builder job in the cache, relays its log, polls its state and waits for its image."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.bake.ensure import FreshnessCheck
from fatsqsh.cache.catalog import for_logs
from fatsqsh.cache.directory import Cache, read_record, time_limited, write_record
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.marks import find
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotBeLive, Failure
from fatsqsh.core.records import Record, parse_json
from fatsqsh.core.request import Status
from fatsqsh.core.units import show_duration
from fatsqsh.slurm.control import Ending, JobState, job_state

# The interval between squeue calls grows from the minimum to the maximum.
_MIN_POLL_SECONDS = 2
_MAX_POLL_SECONDS = 30
_LOG_POLL_SECONDS = 0.5
_SECONDS_WORTH_A_LINE = 5  # a job that runs speaks for itself, and a short wait needs no word

# NFS may remember for this long that a file is not there, and so hide a new image.
_NEGATIVE_CACHE_SECONDS = 60


class BuilderJob(NamedTuple):
    id: str
    log: Path


class _JobFile(Record):
    job: str = ""
    log: str = ""  # only its name: nodes may mount the cache in different places


@time_limited
def remember_job(cache: Cache, key: str, cluster: str, job: BuilderJob) -> None:
    write_record(cache, cache.job(key, cluster), _JobFile(job.id, job.log.name))


@time_limited
def recall_job(cache: Cache, key: str, cluster: str) -> BuilderJob | None:
    """The last builder job of `key` on `cluster`, which may have ended."""
    record = read_record(_JobFile, cache.job(key, cluster))
    if not record.job.isdecimal():
        return None
    return BuilderJob(record.job, cache.job_log(record.log))


@time_limited
def create_job_log(cache: Cache, key: str) -> Path:
    """Create the job's log now: a file that Slurm created would lack the cache's permissions."""
    log = cache.new_job_log(key)
    os.close(for_logs(cache).open(log))
    return log


@time_limited
def _read_job_log(cache: Cache, log: Path, position: int) -> list[bytes]:
    """The complete lines from byte `position` on, with their newlines."""
    try:
        with open(log, "rb") as file:  # NFS shows appended data only after a new open
            file.seek(position)
            return [line for line in file if line.endswith(b"\n")]
    except OSError:
        return []


class Followed(Protocol):
    """A builder to follow: a batch job, or a step in the caller's allocation."""

    @property
    def id(self) -> str: ...

    @property
    def log(self) -> Path: ...

    def state(self) -> JobState | None: ...


class CannotStart(Failure):
    """The builder would wait in the queue until somebody steps in."""

    def __init__(self, job: Job, state: JobState) -> None:
        problem = f"the builder job {job.id} cannot start: it is {state}"
        super().__init__(Cause.SLURM, f"{problem}; check its partition, account, QOS and limits")
        self.log = str(job.log)
        self.state = state


class Job(NamedTuple):
    id: str
    name: str
    log: Path

    def state(self) -> JobState | None:
        """None if the controller does not answer. Raises for a job that would wait for ever."""
        state = job_state(self.id, self.name)
        if state and state.stuck:
            raise CannotStart(self, state)
        return state


def builder_failure(job: Followed, cause: Cause, what: str) -> Failure:
    failure = Failure(cause, f"the builder job {job.id} {what}")
    failure.log = str(job.log)
    return failure


class _BuilderReport(NamedTuple):
    """The JSON result of the builder's `fatsqsh build`. The defaults mean that it was killed."""

    has_image: bool = False
    cause: Cause = Cause.SIGNAL
    reason: str = ""
    was_hit: bool = False


def follow(job: Followed, cache: Cache, timeout: float) -> Status:
    """Wait until the builder reports an image, and return HIT or BUILT.

    A timeout does not cancel the job, since other callers may be waiting for it.
    """
    deadline = time.monotonic() + timeout
    log = _LogRelay(cache, job.log)
    poller = _StatePoller(job)
    last_state = None
    announced = None
    since = 0.0  # when the job was first seen in `last_state`
    while True:
        # Get the state before reading the log, so that an ended job's log is read to its end.
        state = poller.state_if_due()
        outcome_before = log.outcome
        log.relay()
        if log.outcome is not outcome_before:
            poller.hurry()  # the job is about to end
        if log.outcome.was_hit:
            return Status.HIT
        if log.outcome.has_image:
            return Status.BUILT
        if state and state.state == Ending.COMPLETED:
            return Status.BUILT
        if state and state.ended:
            raise _failure_of_ended_job(job, state, log.outcome)
        if state and state != last_state:
            last_state = state
            since = time.monotonic()
        is_lasting = time.monotonic() - since >= _SECONDS_WORTH_A_LINE
        if state and state != announced and state.state != "RUNNING" and is_lasting:
            report.note(f"the builder job {job.id} is {state}")
            announced = state
        if time.monotonic() >= deadline:
            problem = f"is still {last_state or 'unseen'} after {show_duration(timeout)}"
            raise builder_failure(job, Cause.TIMEOUT, f"{problem}; see --timeout")
        tasks.sleep(_LOG_POLL_SECONDS)


def _failure_of_ended_job(job: Followed, state: JobState, outcome: _BuilderReport) -> Failure:
    """The builder's reason if the build failed, or Slurm's if the job was stopped."""
    if outcome.cause is Cause.NOT_LIVE:
        return Failure(outcome.cause, outcome.reason.removeprefix(CannotBeLive.LEAD))
    if state.state == Ending.FAILED and outcome.cause != Cause.SIGNAL:
        return builder_failure(job, outcome.cause, f"failed: {outcome.reason}")
    advice = "see its log, and its limits on time and memory"
    return builder_failure(job, Cause.SLURM, f"ended as {state}; {advice}")


class _StatePoller:
    """Polls the job at growing intervals, since hundreds of callers may follow one job."""

    def __init__(self, job: Followed) -> None:
        self._job = job
        self._pause = _MIN_POLL_SECONDS
        self._due = 0.0

    def state_if_due(self) -> JobState | None:
        if time.monotonic() < self._due:
            return None
        state = self._job.state()
        self._due = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _MAX_POLL_SECONDS)
        return state

    def hurry(self) -> None:
        self._due = min(self._due, time.monotonic() + 1)
        self._pause = _MIN_POLL_SECONDS


class _LogRelay:
    def __init__(self, cache: Cache, path: Path) -> None:
        self._cache = cache
        self._path = path
        self._position = 0
        self.outcome = _BuilderReport()

    def relay(self) -> None:
        """Pass on the new lines, except for the builder's JSON, which becomes `outcome`."""
        for line in _read_job_log(self._cache, self._path, self._position):
            self._position += len(line)
            if line.startswith(b'{"status"'):
                self.outcome = _parse_report(line)
            else:
                report.relay(line.decode(errors="replace").rstrip())


def _parse_report(line: bytes) -> _BuilderReport:
    fields = parse_json(line)
    try:
        cause = Cause(fields.get("cause", Cause.SIGNAL))
    except ValueError:
        cause = Cause.SLURM  # the builder may be a later release, with causes of its own
    if cause is Cause.USAGE:  # the mistake is in the builder's call, and not in ours
        cause = Cause.SLURM
    return _BuilderReport(
        has_image=bool(fields.get("skip_install") or fields.get("layers")),
        cause=cause,
        reason=str(fields.get("reason", "")),
        was_hit=fields.get("status") == Status.HIT,
    )


class BuiltImage(NamedTuple):
    entry: Entry
    is_current: bool  # its base and tarball have not changed since the builder fetched them


def await_image(job: Followed, status: Status, freshness: FreshnessCheck) -> BuiltImage:
    """Wait for the builder's image to show on this node. `status` is what the builder reported."""
    request = freshness.request
    replaced_id = None
    if freshness.outdated and status is Status.BUILT:
        replaced_id = freshness.outdated.id
    for _ in range(_NEGATIVE_CACHE_SECONDS):
        entry = find(freshness.cache, request.key, request.settings.layered)
        if entry and entry.id != replaced_id:
            current = freshness.look()
            return BuiltImage(current or entry, is_current=current is not None)
        tasks.sleep(1)
    advice = "the cache must be on a shared file system"
    raise builder_failure(job, Cause.SLURM, f"has ended, but its image is not here; {advice}")
