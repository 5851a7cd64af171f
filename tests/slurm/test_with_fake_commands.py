"""Fakes of Slurm's commands show what they are given, and play states that a test cluster lacks."""

import pytest


@pytest.mark.parametrize(
    "state",
    [
        "CANCELLED by 1234",
        "OUT_OF_MEMORY",
        "NODE_FAIL",
        "PREEMPTED",
        "TIMEOUT",
        "BOOT_FAIL",
        "REQUEUE_HOLD",
        "FORGOTTEN",
    ],
)
def test_every_end_state_gives_the_fallback(fat, state):
    fat.fake("sbatch", "echo 12")
    fat.fake("scontrol", "echo 'ClusterName = fake'")
    if state == "FORGOTTEN":
        fat.fake("squeue", "echo Invalid job id specified >&2; exit 1")
    else:
        fat.fake("squeue", f"echo '{state}|None|'")
    answer = fat("submit")
    assert answer.code == 0
    assert answer.status == "fallback"
    assert state in answer.reason


def test_a_controller_that_does_not_answer_is_asked_gently(fat):
    fat.fake("sbatch", "echo 12")
    fat.fake("scontrol", "exit 1")
    fat.fake("squeue", f"echo >>{fat.tmp_dir}/asked; exit 1")
    assert fat("submit", "--timeout", "4s").cause == "timeout"
    assert len((fat.tmp_dir / "asked").read_text()) <= 3


def test_the_srun_line(fat, base):
    fat.fake("srun", 'printf "%s\\n" "$@"; exit 3')
    theirs = ["--gpus=8", "-N", "2", "--container-env", "A", "--container-env=B", "--comment=a b"]
    done = fat("srun", "--no-layered", *theirs, "--", "echo", "--base", SLURM_JOB_ID=1)
    words = done.stdout.splitlines()
    assert done.code == 3
    assert words[0] == f"--container-image={fat('lookup').image}"
    assert {"--container-readonly", "--no-container-remap-root", "--kill-on-bad-exit=1"} < set(
        words
    )
    (variables,) = [word for word in words if word.startswith("--container-env")]
    assert variables.startswith("--container-env=A,B,")
    assert "SKIP_INSTALL" in variables
    assert "\n--gpus=8\n-N\n2\n--comment=a b\n" in done.stdout
    assert words[-2:] == ["echo", "--base"]
    assert fat("srun", "--container-image=x", "--", "true").code == 2
    assert fat("srun", "true").code == 2


@pytest.mark.parametrize(
    "options, is_for_pyxis, is_writable",
    [
        ([], False, False),
        (["--container-name=w"], False, True),
        (["--container-name=w", "--container-readonly"], False, False),
        (["--container-save=x.sqsh"], True, True),
        (["--container-unshare=net"], True, False),
    ],
)
def test_what_chooses_pyxis_and_a_writable_image(fat, options, is_for_pyxis, is_writable):
    fat.fake("srun", 'printf "%s\\n" "$@"')
    done = fat("srun", *options, "--", "true", SLURM_JOB_ID=1)
    assert ("--container-image=" in done.stdout) == is_for_pyxis, done
    assert bool(list(fat.cache.glob("fat-*"))) == is_for_pyxis
    assert ("--container-writable" in done.stdout) == is_writable


@pytest.fixture
def controller(fat):
    """Fakes that accept any job. The result is the file of sbatch's arguments, a call a line."""
    fat.fake("sbatch", 'echo "$@" >>submitted; wc -l <submitted')
    fat.fake("scontrol", "echo 'ClusterName = fake'")
    fat.fake("scancel", "true")
    return fat.tmp_dir / "submitted"


def test_a_builder_that_cannot_start_is_named_at_once(fat, controller):
    fat.fake("squeue", "echo 'PENDING|QOSMinGRES|'")
    assert "QOSMinGRES" in fat("submit", "--qos=ci").reason
    (arguments,) = controller.read_text().splitlines()
    assert "--qos=ci" in arguments.split()


def test_the_default_time_limit_gives_way_to_that_of_a_qos(fat, controller):
    too_long = "PENDING|QOSMaxWallDurationPerJobLimit|"
    fat.fake("squeue", f"case $* in *jobs=1*) echo '{too_long}';; *) echo 'RUNNING|None|';; esac")
    assert fat("submit", "--no-wait").job_id == "2"
    first, second = controller.read_text().splitlines()
    assert "--time=130" in first
    assert "--time" not in second
