"""What is asked of Slurm, and what a builder job is told, within one process."""

import os

import pytest

from fatsqsh.core.context import Context, using
from fatsqsh.slurm.control import JobState, active_jobs, cluster_name


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_CLUSTER_NAME", raising=False)

    def write(program, output):
        (tmp_path / program).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / program).chmod(0o755)

    return write


def test_the_jobs_are_listed_once_in_each_call(fake):
    fake("scontrol", "ClusterName = one")
    fake("squeue", "1 1")
    with using(Context()):
        assert active_jobs("one") == {"1"}
        fake("squeue", "2 2")
        assert active_jobs("one") == {"1"}
        assert active_jobs("another") is None
    with using(Context()):
        assert active_jobs("one") == {"2"}


def test_the_configuration_is_read_again_in_the_next_call(fake):
    for name in ("one", "two"):
        fake("scontrol", f"ClusterName = {name}")
        with using(Context()):
            assert cluster_name() == name


@pytest.mark.parametrize(
    "reason",
    [
        "QOSMinGRES",
        "QOSMinCpuNotSatisfied",
        "InvalidAccount",
        "InvalidQOS",
        "AssocMaxCpuPerJobLimit",
        "AssocMaxGRESPerJob",
        "QOSMaxMemoryPerNode",
        "AssocGrpCPUMinutesLimit",
        "JobHeldAdmin",
        "launch failed requeued held",
    ],
)
def test_reasons_that_never_pass(reason):
    assert JobState("PENDING", reason).stuck


@pytest.mark.parametrize(
    "reason",
    ["Priority", "QOSMaxJobsPerUserLimit", "AssocGrpCpuLimit", "AssocGrpCPURunMinutesLimit", ""],
)
def test_reasons_that_pass_when_other_jobs_end(reason):
    assert not JobState("PENDING", reason).stuck
