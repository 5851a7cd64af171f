"""Gives all the nodes of a job step one answer to a question that each of them has.

If each node asked a server by itself, a large step would flood it, and a tarball or a tag that
changed at that moment would start the step's ranks on different images.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import (
    Cache,
    json_bytes,
    read_json,
    read_record,
    time_limited,
    write_record,
)
from fatsqsh.cache.layout import Area
from fatsqsh.core import context, tasks
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import modified, remove
from fatsqsh.core.records import JsonObject, R, Record, from_json, to_json
from fatsqsh.core.request import digest

# Slurm reuses the ids of a requeued job, and all ids after a reset. srun's port then differs.
_STEP_VARIABLES = (
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_STEP_ID",
    "SLURM_SRUN_COMM_PORT",
)
_PAUSE_SECONDS = 0.2
_LATEST_NODE_SECONDS = 60  # a node that asks later than this did not start with the others


class _Calls(Record):
    number: int = 0


def once_per_step(
    cache: Cache, question: str, kind: type[R], ask: Callable[[], R], seconds: float
) -> R:
    """The first node calls `ask`, and the others wait up to `seconds` for its answer.

    A node asks by itself if the answer is old or does not come, or if the cache cannot be written.
    """
    if not _is_one_of_several_nodes():
        return ask()
    try:
        path, is_first = _enrol(cache, _name_in_step(question))
    except OSError:
        return ask()
    if not is_first:
        document = _wait_for(cache, path, seconds)
        announced = from_json(kind, document) if document else None
        return announced or ask()
    try:
        answer = ask()
    except BaseException:
        with suppress(Failure):
            cache.with_timeout(lambda: remove(path))
        raise
    _announce(cache, path, json_bytes(to_json(answer)))
    return answer


@time_limited
def numbered(cache: Cache, question: str) -> str:
    """A step's script may ask again. Each node's second question then gets a second answer."""
    if not _is_one_of_several_nodes():
        return question
    earlier = 0
    with suppress(OSError):
        node = context.environ().get("SLURM_NODEID")
        path = cache.record(Area.STEP_ANSWERS, _name_in_step(f"{question} on {node}"))
        earlier = read_record(_Calls, path).number
        if not _is_the_task_itself():  # that cannot ask again, so a large step leaves no counts
            write_record(cache, path, _Calls(earlier + 1))
    return f"{question} {earlier}"


def _name_in_step(question: str) -> str:
    step = [context.environ().get(name) for name in _STEP_VARIABLES]
    return digest([step, os.geteuid(), question])


def _is_one_of_several_nodes() -> bool:
    environ = context.environ()
    return "SLURM_STEP_ID" in environ and environ.get("SLURM_STEP_NUM_NODES") != "1"


def _is_the_task_itself() -> bool:
    """As in `srun fatsqsh enter`. This process may be a fork of the task's."""
    task = context.environ().get("SLURM_TASK_PID", "self")
    return Path(f"/proc/{task}/cmdline").read_bytes() == Path("/proc/self/cmdline").read_bytes()


@time_limited
def _enrol(cache: Cache, name: str) -> tuple[Path, bool]:
    """The file for the answer, and whether this node has created it."""
    path = cache.record(Area.STEP_ANSWERS, name)
    try:
        os.close(cache.open(path))
    except FileExistsError:
        return path, False
    return path, True


@time_limited
def _announce(cache: Cache, path: Path, answer: bytes) -> None:
    """Writes in place: NFS shows a closed file's contents at once, but a rename only later."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            file.write(answer)
    except OSError:
        remove(path)


def _wait_for(cache: Cache, path: Path, seconds: float) -> JsonObject:
    """The first node's answer. Empty if it is old, withdrawn or late."""
    if time.time() - cache.with_timeout(lambda: modified(path)) > _LATEST_NODE_SECONDS:
        return {}
    deadline = time.monotonic() + seconds
    while True:
        document = cache.with_timeout(lambda: read_json(path))
        if document or time.monotonic() > deadline or not cache.with_timeout(path.exists):
            return document
        tasks.sleep(_PAUSE_SECONDS)
