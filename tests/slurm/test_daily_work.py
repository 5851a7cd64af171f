"""`--live`, `--key`, `shell` and `list --job`, through Slurm."""

import os
import re

import pytest

from tests.support.accounts import USERS
from tests.support.checkouts import Checkout
from tests.support.cluster import NEEDS_PYXIS
from tests.support.driver import wait_until
from tests.support.job_steps import ENTER, SHOW, srun

LAUNCHERS = pytest.mark.parametrize(
    "launcher", ["--launcher=enroot", pytest.param("--launcher=pyxis", marks=NEEDS_PYXIS)]
)


@LAUNCHERS
@pytest.mark.stress
def test_an_edit_needs_no_builder_and_results_stay(fat, cluster, web, launcher):
    pyproject = '[tool.fatsqsh.job-env]\nCOLOUR = "red"'
    files = {"requirements.txt": "left", "pyproject.toml": pyproject, "runs/train.py": ""}
    checkout = Checkout(fat, files).use()
    fat.recipe(None)
    (checkout.path / "runs").chmod(0o777)
    step = ["srun", launcher, "--live", f"--chdir={checkout.path}/runs"]
    assert "submitted the builder" in fat(*step, "--", "true").stderr
    train = "import left, os; open('result', 'w').write(os.environ['COLOUR'])"
    checkout.write({"runs/train.py": train})
    for cache in ("--strict", "--cache-dir=/proc/nowhere"):
        job = fat(*step, cache, "--", "python3", "train.py")
        assert job.code == 0, job
        assert "submitted" not in job.stderr
        assert (checkout.path / "runs/result").read_text() == "red"
        (checkout.path / "runs/result").unlink()


@LAUNCHERS
def test_a_job_names_its_key_which_starts_the_same_code_later(fat, cluster, launcher):
    checkout = Checkout(fat, {"App/note": "one"}).use()
    fat.write("prolog", f"#!/bin/sh\ntouch {fat.tmp_dir}/ran").chmod(0o755)
    job = fat("srun", launcher, "--prolog=./prolog", "--", "sh", "-c", "echo $SLURM_JOB_ID")
    (key,) = re.findall(r"fatsqsh: key (\w+)", job.stderr)
    assert (fat.tmp_dir / "ran").exists()
    assert [use["key"] for use in fat("list", "--job", job.stdout).jobs] == [key]
    checkout.write({"App/note": "two"})
    assert fat("srun", launcher, "--key", key, "--", *SHOW).stdout == "1 one\n"
    assert srun(fat, *ENTER, "--key", key, "--", *SHOW).stdout == "1 one\n"
    assert srun(fat, *ENTER, "--key", "0" * 16, "--", *SHOW).code == 1


@LAUNCHERS
def test_a_live_job_records_the_code_that_it_starts_with(fat, cluster, launcher):
    checkout = Checkout(fat, {"App/note": "one", "train.py": ""}).use(live=None)
    for path in (checkout.path, checkout.path / ".git"):
        os.chown(path, USERS["first"], -1)
    name = f"record{launcher}"
    call = fat.start("srun", launcher, "--hold", "-J", name, "--", "true").wait_for("queued")
    checkout.write({"train.py": "edited in the queue\n"})
    (job,) = cluster.jobs(name)
    cluster.run("scontrol", "release", job)
    assert call.wait().code == 0, call
    assert "+edited in the queue" in fat.text("show", "--job", job, "--patch").stdout
    assert not re.search(r"is RUNNING|--layered", call.stderr.partition("queued")[0])


@pytest.mark.stress
def test_a_builder_job_that_finds_no_way_to_be_live_gives_the_frozen_copy(fat, cluster):
    Checkout(fat, {"App/note": "one"}).use(live=None)
    fat.recipe('[install]\nfinish = ["echo made >table.bin"]')
    job = fat("srun", "--strict", "--", "cat", "table.bin")
    assert job.stdout == "made\n", job
    assert "copy of the checkout, because a mount would hide" in job.stderr
    refused = fat("srun", "--live", "--", "true")
    assert refused.code == 2
    assert refused.stderr.splitlines()[-1].count("cannot be live") == 1


@LAUNCHERS
def test_a_shell_joins_the_container_of_a_running_job(fat, cluster, launcher):
    assert fat("shell", launcher, "--", *SHOW).stdout == "1 one\n"
    work = "echo running >/tmp/state; cd /etc; echo job $SLURM_JOB_ID ready; sleep 60"
    running = fat.start("srun", launcher, "--", "sh", "-c", work).wait_for("ready")
    job = running.stdout.split()[1]
    joined = fat(
        "shell", "--jobid", job, "--", "sh", "-c", "cat /tmp/state; pwd", FATSQSH_BASE=None
    )
    assert joined.stdout == "running\n/etc\n", joined


@pytest.mark.stress
def test_a_shell_says_why_it_cannot_join(fat, cluster):
    def submit(*options):
        return fat.spawn("sbatch", "--parsable", *options, "--wrap=sleep 60").wait().stdout.strip()

    assert "is PENDING" in fat("shell", "--jobid", submit("--hold")).stderr
    assert "knows no job" in fat("shell", "--jobid=99999").stderr
    plain = submit()
    wait_until(lambda: cluster.state(plain) == "RUNNING")
    assert "runs no container" in fat("shell", "--jobid", plain).stderr


@pytest.mark.parametrize(
    "launcher",
    ["enroot", pytest.param("pyxis", marks=NEEDS_PYXIS), pytest.param("hook", marks=NEEDS_PYXIS)],
)
@pytest.mark.stress
def test_kernels_reach_another_node_once_every_task_has_succeeded(fat, cluster, hook, launcher):
    step = ["srun", f"--launcher={launcher}", "--kernel-cache"]
    first, second = sorted(set(fat.spawn("sinfo", "-hNo", "%N").wait().stdout.split()))
    script = 'echo $SLURM_PROCID >"$TRITON_CACHE_DIR/$SLURM_PROCID"; sleep 2'
    failing = f"{script}; sleep $SLURM_PROCID; exit $SLURM_PROCID"
    assert fat(*step, "-w", first, "-n2", "--", "sh", "-c", failing).code == 1
    assert not list(fat.cache.glob("kernels/*/*"))
    assert fat(*step, "-w", first, "-n2", "--", "sh", "-c", script).code == 0
    job = fat(*step, "-w", second, "--", "sh", "-c", 'cat "$TRITON_CACHE_DIR"/*')
    assert job.stdout == "0\n1\n", job
