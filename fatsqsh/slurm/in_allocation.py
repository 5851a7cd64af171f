"""`ensure` under `salloc`, whose shell stays on the login node: a step of the job does the build.

A job of its own might wait for the very nodes that the caller holds.
"""

from __future__ import annotations

import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import jobs
from fatsqsh.cache.layout import Cache
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer, Status
from fatsqsh.resolve.freshness import FreshnessCheck
from fatsqsh.resolve.lookup import base_result, fat_result
from fatsqsh.slurm.arrival import await_image
from fatsqsh.slurm.control import Ending, JobState
from fatsqsh.slurm.follow import follow
from fatsqsh.slurm.handover import Handover, hand_over
from fatsqsh.support import context
from fatsqsh.support.errors import Failure

_SCRIPT = "FATSQSH_BUILDER_SCRIPT"


class _Step(NamedTuple):
    id: str  # of its job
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
    """Whether this process has nodes, but was not started on one of them by slurmd."""
    return "SLURM_JOB_NODELIST" in context.environ() and "SLURMD_NODENAME" not in context.environ()


def build_in_allocation(request: Request, job: str, builder_command: Sequence[str]) -> Answer:
    """The fat image, built on a node of `job` if nobody has built it. Or else the base."""
    cache = Cache.of(request.settings)
    freshness = FreshnessCheck(request, cache)
    began = time.monotonic()
    try:
        entry = freshness.look()
        if entry:
            return fat_result(request, cache, Status.HIT, entry)
        cache.create()
        log = jobs.create_log(cache, request.key)
        timeout = request.settings.lock_timeout + request.settings.build_timeout
        with _running(hand_over(request, builder_command, log), job, log) as step:
            status = follow(step, cache, timeout)
        entry = await_image(step, status, freshness).entry
        return fat_result(request, cache, status, entry, waited=time.monotonic() - began)
    except Exception as error:
        return base_result(request, cache, Failure.of(error))


@contextmanager
def _running(handover: Handover, job: str, log: Path) -> Iterator[_Step]:
    command = ["srun", f"--jobid={job}", "--nodes=1", "--ntasks=1", "--overlap", "--mpi=none"]
    command += ["--export=ALL", "--job-name=fatsqsh", "/bin/sh", "-c", f'eval "${_SCRIPT}"']
    environment = handover.environment | {_SCRIPT: handover.script}
    with (
        open(log, "ab") as output,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as srun,
    ):
        try:
            yield _Step(job, log, srun)
        except BaseException:
            srun.terminate()
            raise
