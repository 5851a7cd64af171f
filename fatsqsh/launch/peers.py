"""The tasks that share a container, and how to tell when none needs it any more."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from fatsqsh.support import context

# How long a task that has not come is waited for, where its step cannot be watched instead.
_PATIENCE_SECONDS = 5


class Process(NamedTuple):
    """With the time at which it started, since ids are used again."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> Process:
        status = _status(pid)
        return cls(pid, status.started if status else "")

    @property
    def is_alive(self) -> bool:
        status = _status(self.pid)
        return status is not None and status.started == self.started and status.state != "Z"


class _Status(NamedTuple):
    name: str
    state: str
    parent: int
    started: str


class Arrival(NamedTuple):
    """What a task says of itself."""

    step: str
    peers: int  # how many tasks its step has on this node
    step_daemon: Process | None  # which ends with the step

    @classmethod
    def of_this_task(cls) -> Arrival:
        step = context.environ().get("SLURM_STEP_ID", "")
        if not step:
            return cls("", 1, None)
        return cls(step, tasks_on_this_node(), _step_daemon())


class Peers:
    """A quick task may end before a slow one has come, so those that are to come count too."""

    def __init__(self) -> None:
        self._tasks: set[Process] = set()
        self._awaited: dict[Arrival, int] = {}
        self._last_arrival = time.monotonic()

    def add(self, pid: int, arrival: Arrival) -> None:
        self._tasks.add(Process.of(pid))
        self._awaited[arrival] = self._awaited.get(arrival, arrival.peers) - 1
        self._last_arrival = time.monotonic()

    def need_container(self) -> bool:
        self._tasks = {task for task in self._tasks if task.is_alive}
        if self._tasks:
            return True
        return any(self._may_come(step) for step, left in self._awaited.items() if left > 0)

    def _may_come(self, arrival: Arrival) -> bool:
        if arrival.step_daemon:
            return arrival.step_daemon.is_alive
        return time.monotonic() - self._last_arrival < _PATIENCE_SECONDS


def tasks_on_this_node() -> int:
    """Slurm writes the counts of all the step's nodes like 8(x3),4."""
    environ = context.environ()
    counts: list[int] = []
    listed = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    for count, times in re.findall(r"(\d{1,6})(?:\(x(\d{1,6})\))?", listed):
        counts += [int(count)] * int(times or 1)
    node = environ.get("SLURM_NODEID", "0")
    if node.isdecimal() and int(node) < len(counts):
        return counts[int(node)]
    return 1


def _step_daemon() -> Process | None:
    pid = os.getppid()
    while status := _status(pid):
        if status.name == "slurmstepd":
            return Process(pid, status.started)
        pid = status.parent
    return None


def _status(pid: int) -> _Status | None:
    try:
        line = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    # The name stands in brackets, and may itself hold any character.
    name, _, rest = line.partition("(")[2].rpartition(") ")
    fields = rest.split()
    return _Status(name, state=fields[0], parent=int(fields[1]), started=fields[19])
