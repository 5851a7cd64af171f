"""Follows a builder job: relays its log, and asks Slurm for its state as seldom as will do."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.cache import jobs
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.slurm.control import JobState, job_state
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.records import parse_json
from fatsqsh.support.units import show_duration

_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 30


class Job(NamedTuple):
    id: str
    name: str
    log: Path

    def state(self) -> JobState | None:
        """Raises a failure for a job that would wait for ever."""
        state = job_state(self.id, self.name)
        if state and state.stuck:
            raise self.failure(
                Cause.SLURM,
                f"cannot start: it is {state}; scancel it, and check its partition and limits",
            )
        return state

    def failure(self, cause: Cause, what: str) -> Failure:
        failure = Failure(cause, f"the builder job {self.id} {what}")
        failure.log = str(self.log)
        return failure


def follow(job: Job, cache: Cache, timeout: float) -> None:
    """Return once the builder says that the image is there. Giving up leaves the job to whoever else waits for it."""
    log, known = _Log(job.log), None
    end, pause, next_poll = time.monotonic() + timeout, _SHORTEST_PAUSE, 0.0
    while True:
        state = None
        if time.monotonic() >= next_poll:
            state, next_poll = job.state(), time.monotonic() + pause
            pause = min(pause * 2, _LONGEST_PAUSE)
        if log.relay(cache):  # the builder has answered, so its job is about to end
            pause, next_poll = _SHORTEST_PAUSE, min(next_poll, time.monotonic() + 1)
        if log.answer.get("skip_install") or (state and state.state == "COMPLETED"):
            return
        if state and state.ended:
            cause, reason = log.answer.get("cause", Cause.SIGNAL), log.answer.get("reason")
            if state.state == "FAILED" and cause != Cause.SIGNAL:
                raise job.failure(cause, f"failed: {reason}")
            raise job.failure(
                Cause.SLURM, f"ended as {state}; see its log, and its limits on time and memory"
            )
        if state and state != known:
            report.note(f"the builder job {job.id} is {(known := state)}")
        if time.monotonic() >= end:
            raise job.failure(
                Cause.TIMEOUT,
                f"is still {known or 'unseen'} after {show_duration(timeout)}; see --timeout",
            )
        tasks.sleep(0.5)


class _Log:
    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        self.answer: dict[str, Any] = {}

    def relay(self, cache: Cache) -> bool:
        """Pass on the new lines. True if the builder's answer was among them."""
        before = self.answer
        for line in jobs.read_log(cache, self.path, self.position):
            self.position += len(line)
            if line.startswith(b'{"status"'):
                self.answer = parse_json(line)
            else:
                report.relay(line.decode(errors="replace").rstrip())
        return self.answer is not before
