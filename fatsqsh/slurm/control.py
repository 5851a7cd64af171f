"""Queries the Slurm controller, and reads Slurm's options. Nothing here needs slurmdbd."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from fatsqsh.cache.layout import cluster_label
from fatsqsh.core import context, process

# The states, and the reasons for pending, that a job does not leave by itself.
_HELD_STATES = ("REQUEUE_HOLD", "SPECIAL_EXIT")
_HOPELESS_REASON = re.compile(
    r"""
    AccountNotAllowed | BadConstraints | DependencyNeverSatisfied | InvalidAccount | InvalidQOS
    | JobHeldAdmin | JobHoldMaxRequeue | MaxMemPerLimit | QOSNotAllowed | ReservationDeleted
    | Partition(Config|Down|Inactive|NodeLimit|TimeLimit)
    | QOSMin.*                               # the job asks for too little, such as no GPU
    | (Assoc|QOS).*Per(Job|Node)(Limit)?     # it asks for too much, whatever else runs
    | (Assoc|QOS)Grp(?!.*Run).*(Minutes|Wall)(Limit)?  # the budget is spent
    | .*requeued.held | Job's.(account|QOS).not.permitted.*
    """,
    re.VERBOSE,
)

# The caller may itself be in a job. That job's variables would filter a query, or give a builder
# the caller's GPUs or container.
_JOB_VARIABLE = re.compile(
    r"(SLURM|SBATCH|SRUN|SALLOC|SQUEUE|SCONTROL|PYXIS|PMI|PMIX|OMPI|_SLURM)_|SLURMD_|CUDA_VISIBLE_"
)
_NEEDED_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_ACCOUNT")


class Ending(StrEnum):
    """The states in which a job has ended."""

    BOOT_FAIL = "BOOT_FAIL"
    CANCELLED = "CANCELLED"
    COMPLETED = "COMPLETED"
    DEADLINE = "DEADLINE"
    FAILED = "FAILED"
    LAUNCH_FAILED = "LAUNCH_FAILED"
    NODE_FAIL = "NODE_FAIL"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    PREEMPTED = "PREEMPTED"
    REVOKED = "REVOKED"
    TIMEOUT = "TIMEOUT"
    # Not a Slurm state: the controller has dropped the job, which happens minutes after it ends.
    FORGOTTEN = "FORGOTTEN"


class JobState(NamedTuple):
    """A state and reason as squeue prints them: strings, since Slurm releases add new ones."""

    state: str
    reason: str = ""

    @property
    def ended(self) -> bool:
        word, _, _ = self.state.partition(" ")  # as in "CANCELLED by 1234"
        return word.rstrip("+") in tuple(Ending)

    @property
    def stuck(self) -> bool:
        """Whether the job will stay in the queue until someone intervenes."""
        if self.state in _HELD_STATES:
            return True
        return not self.ended and bool(_HOPELESS_REASON.fullmatch(self.reason))

    @property
    def asks_too_much_time(self) -> bool:
        return self.reason.endswith(("PartitionTimeLimit", "WallDurationPerJobLimit"))

    def __str__(self) -> str:
        if self.reason:
            return f"{self.state} ({self.reason})"
        return str(self.state)


def client_environment() -> dict[str, str]:
    """The environment for Slurm's commands."""
    return {
        name: value
        for name, value in context.environ().items()
        if name in _NEEDED_VARIABLES or not _JOB_VARIABLE.match(name)
    }


@context.once_per_call
def configuration() -> dict[str, str]:
    """The output of `scontrol show config`. Empty if Slurm is absent or does not answer."""
    scontrol = process.capture(["scontrol", "show", "config"], client_environment())
    return dict(re.findall(r"^(\w+)[ \t]*= (.*)$", scontrol.stdout, re.MULTILINE))


def cluster_name() -> str:
    return context.environ().get("SLURM_CLUSTER_NAME") or configuration().get("ClusterName", "")


def job_state(job: str, name: str = "") -> JobState | None:
    """None if the controller does not answer."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%j"]
    squeue = process.capture(command, client_environment())
    if squeue.returncode and "Invalid job id" not in squeue.stderr:
        return None
    state, _, rest = squeue.stdout.strip().partition("|")
    reason, _, actual_name = rest.partition("|")
    # Slurm reuses job ids, so a job with a different name is a different job.
    if not state or (name and actual_name not in (name, "")):
        return JobState(Ending.FORGOTTEN)
    if reason == "None":
        return JobState(state)
    return JobState(state, reason)


def newest_job(name: str) -> str | None:
    """This user's last job of that name, among those that have not ended."""
    command = ["squeue", "--noheader", f"--user={os.getuid()}", f"--name={name}", "--format=%A"]
    words = process.capture(command, client_environment()).stdout.split()
    return max(filter(str.isdecimal, words), key=int, default=None)


def cancel(job: str) -> None:
    process.capture(["scancel", job], client_environment())


def partition_minutes(names: str | None) -> list[int]:
    """The finite time limits of the partitions `names` (a,b,c), or else of the default one."""
    command = ["scontrol", "--oneliner", "--all", "show", "partition"]
    limits = []
    for line in process.capture(command, client_environment()).stdout.splitlines():
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        is_wanted = fields.get("Default") == "YES"
        if names:
            is_wanted = fields.get("PartitionName") in names.split(",")
        limit = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", fields.get("MaxTime", ""))
        if is_wanted and limit:
            days, hours, minutes = map(int, limit.groups("0"))
            limits.append((days * 24 + hours) * 60 + minutes)
    return limits


@context.once_per_call
def active_jobs(cluster: str) -> set[str] | None:
    """The ids of the jobs of `cluster` that have not ended.

    None if that cannot be known: the cluster is not ours, does not answer, or hides some jobs.
    """
    config = configuration()
    if "ClusterName" not in config or cluster_label(config["ClusterName"]) != cluster:
        return None
    if "jobs" in config.get("PrivateData", "") and os.geteuid() != 0:
        return None
    # A task of an array has an id of its own (%A), and its array's (%F). A lease may name either.
    command = ["squeue", "--noheader", "--all", "--format=%A %F"]
    squeue = process.capture(command, client_environment())
    if squeue.returncode:
        return None
    return set(squeue.stdout.split())


def job_has_ended(job: str) -> bool:
    """Whether a job of this cluster has ended. False if Slurm cannot tell."""
    jobs = active_jobs(cluster_label(cluster_name()))
    return jobs is not None and job not in jobs


def value_in(words: Sequence[str], flag: str, short_flag: str | None = None) -> str | None:
    """The value of an option. Of several, the last wins, as it does in Slurm."""
    value = None
    for word, following in pairwise([*words, ""]):
        if word in (flag, short_flag):
            value = following
        elif word.startswith(f"{flag}="):
            value = word.removeprefix(f"{flag}=")
        elif short_flag and word.startswith(short_flag):
            value = word.removeprefix(short_flag)
    return value
