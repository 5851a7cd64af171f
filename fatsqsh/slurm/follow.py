"""Follows a builder job: relays its log, and asks Slurm for its state as seldom as will do."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.cache import jobs
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.model.result import Status
from fatsqsh.slurm.control import Ending, JobState, job_state
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.records import parse_json
from fatsqsh.support.units import show_duration

# Seconds between two questions to the controller, and between two reads of the log.
_SHORTEST_PAUSE = 2
_LONGEST_PAUSE = 30
_LOG_PAUSE = 0.5


class Followed(Protocol):
    """A builder: a job of its own, or a step of the caller's."""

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


class _Outcome(NamedTuple):
    """What the builder's `fatsqsh build` printed last. By default, it was killed before that."""

    has_image: bool = False
    cause: Cause = Cause.SIGNAL
    reason: str = ""
    was_hit: bool = False


def follow(job: Followed, cache: Cache, timeout: float) -> Status:
    """Return once the builder says that the image is there, with whether it had to build it.

    Giving up does not cancel the job, since other callers may be waiting for it.
    """
    deadline = time.monotonic() + timeout
    log = _Log(cache, job.log)
    poller = _Poller(job)
    last_state = None
    while True:
        # The state is asked first, so that the log of a job that has ended is read to its end.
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
            raise _failure(job, state, log.outcome)
        if state and state != last_state:
            report.note(f"the builder job {job.id} is {state}")
            last_state = state
        if time.monotonic() >= deadline:
            problem = f"is still {last_state or 'unseen'} after {show_duration(timeout)}"
            raise builder_failure(job, Cause.TIMEOUT, f"{problem}; see --timeout")
        tasks.sleep(_LOG_PAUSE)


def _failure(job: Followed, state: JobState, outcome: _Outcome) -> Failure:
    """The builder's own account if it failed by itself, and Slurm's if it was stopped."""
    if state.state == Ending.FAILED and outcome.cause != Cause.SIGNAL:
        return builder_failure(job, outcome.cause, f"failed: {outcome.reason}")
    advice = "see its log, and its limits on time and memory"
    return builder_failure(job, Cause.SLURM, f"ended as {state}; {advice}")


class _Poller:
    """Asks at growing intervals, since hundreds of callers may follow one job."""

    def __init__(self, job: Followed) -> None:
        self._job = job
        self._pause = _SHORTEST_PAUSE
        self._due = 0.0

    def state_if_due(self) -> JobState | None:
        if time.monotonic() < self._due:
            return None
        state = self._job.state()
        self._due = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return state

    def hurry(self) -> None:
        self._due = min(self._due, time.monotonic() + 1)
        self._pause = _SHORTEST_PAUSE


class _Log:
    def __init__(self, cache: Cache, path: Path) -> None:
        self._cache = cache
        self._path = path
        self._position = 0
        self.outcome = _Outcome()

    def relay(self) -> None:
        """Pass on the new lines, except for the builder's JSON, which becomes `outcome`."""
        for line in jobs.read_log(self._cache, self._path, self._position):
            self._position += len(line)
            if line.startswith(b'{"status"'):
                self.outcome = _parse_outcome(line)
            else:
                report.relay(line.decode(errors="replace").rstrip())


def _parse_outcome(line: bytes) -> _Outcome:
    fields = parse_json(line)
    try:
        cause = Cause(fields.get("cause", Cause.SIGNAL))
    except ValueError:
        cause = Cause.SLURM  # the builder may be a later release, with causes of its own
    return _Outcome(
        has_image=bool(fields.get("skip_install") or fields.get("layers")),
        cause=cause,
        reason=str(fields.get("reason", "")),
        was_hit=fields.get("status") == Status.HIT,
    )
