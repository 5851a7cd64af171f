"""Asks the Slurm controller. Nothing here needs accounting."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import NamedTuple

from fatsqsh.cache.marks import cluster_label
from fatsqsh.support import context, process

ENDED = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED FORGOTTEN LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED "  # noqa: SIM905
    "TIMEOUT".split()
)
_HOPELESS = (
    "BadConstraints",
    "DependencyNeverSatisfied",
    "JobHoldMaxRequeue",
    "PartitionConfig",
    "PartitionNodeLimit",
    "PartitionTimeLimit",
    "QOSMaxWallDurationPerJobLimit",
    "launch failed requeued held",
)

# These would filter a query, or give a builder the caller's GPUs or container.
_INHERITED = re.compile(
    r"(SLURM|SBATCH|SRUN|SALLOC|SQUEUE|SCONTROL|PYXIS|PMI|PMIX|OMPI|_SLURM)_|SLURMD_|CUDA_VISIBLE_"
)
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_ACCOUNT")


class JobState(NamedTuple):
    state: str  # FORGOTTEN once the controller has dropped the job
    reason: str = ""

    @property
    def ended(self) -> bool:
        return self.state.partition(" ")[0].rstrip("+") in ENDED  # as in "CANCELLED by 1234"

    @property
    def stuck(self) -> bool:
        """Whether it will wait until somebody steps in."""
        return (
            self.state in ("REQUEUE_HOLD", "SPECIAL_EXIT")
            or self.reason.replace("_", " ") in _HOPELESS
        )

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason else self.state


def client_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in context.environ().items()
        if name in _KEPT or not _INHERITED.match(name)
    }


@cache
def configuration() -> dict[str, str]:
    """Empty where there is no Slurm, or it does not answer."""
    answer = process.capture(["scontrol", "show", "config"], client_environment())
    return dict(re.findall(r"^(\w+)[ \t]*= (.*)$", answer.stdout, re.MULTILINE))


def cluster_name() -> str:
    return context.environ().get("SLURM_CLUSTER_NAME") or configuration().get("ClusterName", "")


def job_state(job: str, name: str) -> JobState | None:
    """None if the controller does not answer. Ids are reused, so the job must also have its name."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%j"]
    answer = process.capture(command, client_environment())
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return None
    state, reason, found = [*answer.stdout.strip().split("|", 2), "", ""][:3]
    return (
        JobState(state, "" if reason == "None" else reason)
        if state and found in (name, "")
        else JobState("FORGOTTEN")
    )


@cache
def active_jobs(cluster: str) -> set[str] | None:
    """The jobs of `cluster` that have not ended, or None if it is not ours, does not answer, or hides some."""
    config = configuration()
    if "ClusterName" not in config or cluster_label(config["ClusterName"]) != cluster:
        return None
    if "jobs" in config.get("PrivateData", "") and os.geteuid():
        return None
    answer = process.capture(
        ["squeue", "--noheader", "--all", "--format=%A %F"], client_environment()
    )
    return None if answer.returncode else set(answer.stdout.split())
