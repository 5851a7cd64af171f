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

from fatsqsh.cache.directory import Cache, json_bytes, read_json, time_limited
from fatsqsh.core import context, tasks
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove
from fatsqsh.core.records import JsonObject, Record, from_json, to_json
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


def once_per_step(
    cache: Cache, question: str, kind: type[Record], ask: Callable[[], Record], seconds: float
) -> Record:
    """The first node calls `ask`, and the others wait up to `seconds` for its answer.

    A node asks by itself if the answer does not come, or if the cache cannot be written.
    """
    if not _is_one_of_several_nodes():
        return ask()
    step = [context.environ().get(name) for name in _STEP_VARIABLES]
    name = digest(["step", step, os.geteuid(), question])
    try:
        path, is_first = _enrol(cache, name)
    except OSError:
        return ask()
    if not is_first:
        document = _wait_for(cache, path, seconds)
        return from_json(kind, document) if document else ask()
    try:
        answer = ask()
    except BaseException:
        with suppress(Failure):
            cache.with_timeout(lambda: remove(path))
        raise
    _announce(cache, path, json_bytes(to_json(answer)))
    return answer


def _is_one_of_several_nodes() -> bool:
    environ = context.environ()
    is_large_step = "SLURM_STEP_ID" in environ and environ.get("SLURM_STEP_NUM_NODES") != "1"
    return is_large_step and not _is_interactive(environ.get("SLURM_TASK_PID", ""))


def _is_interactive(task: str) -> bool:
    """A task with a terminal is a person's shell, where each command is a new question."""
    with suppress(OSError):
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    return False


@time_limited
def _enrol(cache: Cache, name: str) -> tuple[Path, bool]:
    """The file for the answer, and whether this node has created it."""
    path = cache.checksum(name)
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
    """The first node's answer. Empty if that node has withdrawn its file, or is late."""
    deadline = time.monotonic() + seconds
    while True:
        document = cache.with_timeout(lambda: read_json(path))
        if document or time.monotonic() > deadline or not cache.with_timeout(path.exists):
            return document
        tasks.sleep(_PAUSE_SECONDS)
