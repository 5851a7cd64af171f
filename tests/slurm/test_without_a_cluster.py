"""What needs no cluster. Fakes of Slurm's commands give states that a test cluster cannot."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.directory import Cache
from fatsqsh.core.references import parse_base
from fatsqsh.slurm.keepalive import keep_in_use_with
from tests.support.driver import REPOSITORY, wait_until

PROLOGUE = f"""set -eu
. {REPOSITORY}/scripts/slurm/prologue.sh
echo "$SKIP_INSTALL $FATSQSH_IMAGE ${{#FATSQSH_SCRIPT}}"
"""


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
@pytest.mark.sampled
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
    done = fat("srun", *theirs, "--", "echo", "--base", SLURM_JOB_ID=1)
    words = done.stdout.splitlines()
    assert done.code == 3
    assert words[0] == f"--container-image={fat('lookup').image}"
    assert {"--container-writable", "--container-remap-root", "--kill-on-bad-exit=1"} < set(words)
    assert words[4].startswith("--container-env=A,B,")
    assert "SKIP_INSTALL" in words[4]
    assert words[5:9] == ["--gpus=8", "-N", "2", "--comment=a b"]
    assert words[-2:] == ["echo", "--base"]
    assert fat("srun", "--container-image=x", "--", "true").code == 2
    assert fat("srun", "true").code == 2


def test_an_image_stays_in_use_while_srun_waits(fat, sandbox):
    key = fat.built().key
    waiting = f"""
import os
from fatsqsh.slurm.keepalive import keep_in_use
keep_in_use("{fat.cache}", "{key}", 0.05)
os.execvp("sleep", ["sleep", "600"])
"""
    call = fat.spawn(sys.executable, "-c", waiting)
    mark = fat.cache / "used" / key
    for _ in range(2):
        mark.unlink()
        wait_until(mark.exists)
    call.signal(9)
    sandbox.wait_until_empty()


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.sampled
def test_the_prologue(fat, shell):
    fat.env["FATSQSH_CACHE_DIR"] = fat.tmp_dir / "my cache"
    assert fat.shell(PROLOGUE, shell, FATSQSH_PROLOGUE="lookup").stdout.startswith("0 ")
    assert re.fullmatch(r"1 .*/my cache/fat-\w+\.sqsh \d{5,6}\n", fat.shell(PROLOGUE, shell).stdout)
    assert fat.shell(PROLOGUE, shell, FATSQSH_PROFILE="none").code == 2
    assert fat.shell(PROLOGUE, shell, FATSQSH_BASE="/none.sqsh", FATSQSH_STRICT=1).code == 1


@pytest.mark.parametrize(
    "crash", [None, "exit 1", "exit 2", "exit 0", "echo export FATSQSH_IMAGE=/ha; kill -9 $$"]
)
def test_the_prologue_without_a_working_fatsqsh(fat, crash):
    fat.env |= {"PATH": "/usr/bin:/bin", "SKIP_INSTALL": 1}
    if crash:
        fat.fake("fatsqsh", crash)
    bases = {
        "my base.sqsh": f"{fat.tmp_dir}/my base.sqsh",
        "docker://r.example/a/b:1": "r.example#a/b:1",
        "a/b:1": "a/b:1",
        "h:5#a/b": "h:5#a/b",
        "a:1.2": "a:1.2",
    }
    for base, image in bases.items():
        done = fat.shell(f"set -o pipefail; {PROLOGUE}", FATSQSH_BASE=base)
        assert done.stdout == f"0 {image} 0\n"


@pytest.mark.parametrize(
    "file, start", [("crontab", "17 * * * * "), ("fatsqsh-prune.service", "ExecStart=")]
)
def test_prune_as_cron_and_systemd_run_it(fat, file, start):
    fat.built()
    fat.age(8)
    text = (REPOSITORY / "scripts/cron" / file).read_text()
    text = text.replace("/scratch/fat", str(fat.cache))
    text = text.replace("/opt/fatsqsh/bin", fat.program[0].removesuffix("/fatsqsh"))
    text = text.replace("free 10", "free 0")  # this disk may have less than 10% free
    command = text.partition(start)[2].splitlines()[0]
    # systemd and cron each have their own way to escape a percent sign.
    command = command.replace("%%", "%").replace("\\%", "%")
    variables = re.findall(r"^[A-Z_]+=.*", text, re.MULTILINE)
    calls = [fat.spawn("env", "-i", *variables, "/bin/sh", "-c", command) for _ in range(2)]
    for call in calls:
        assert call.wait().code == 0
        assert call.stdout == ""
        assert call.stderr == ""
    assert fat.files() == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(fat):
    for unit in (REPOSITORY / "scripts/cron").glob("fatsqsh-prune.*"):
        fat.write(unit.name, unit.read_text().replace("/opt/fatsqsh/bin/fatsqsh", fat.program[0]))
    done = fat.spawn(
        "systemd-analyze", "verify", "./fatsqsh-prune.timer", "./fatsqsh-prune.service"
    ).wait()
    assert done.code == 0
    assert "fatsqsh" not in done.stderr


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


def names_kept_by_srun(fat, *options):
    """The arguments of the process that keeps a mark fresh, which is a child of srun."""
    fat.fake("sbatch", "exit 1")
    fat.fake("scontrol", "exit 1")
    fat.fake("srun", "for pid in $(cat /proc/$$/task/*/children); do cat /proc/$pid/cmdline; done")
    return fat("srun", *options, "--", "true").stdout.split("\0")


def test_srun_keeps_a_fat_image_that_serves_as_a_base(fat):
    image = fat.built()
    fat.age(8)
    assert image.key in names_kept_by_srun(fat, "--base", image.image)
    fat("prune", "--max-size=1")
    assert Path(image.image).exists()


def test_srun_keeps_the_imported_base_that_it_falls_back_to(fat, base):
    name = "127.0.0.1:1/a/b:1"
    fat.cache.mkdir()
    slot = Imports(Cache(str(fat.cache)), parse_base(name), os.uname().machine).slot("sha256:1")
    slot.path.parent.mkdir(parents=True)
    shutil.copy(base, slot.path)
    assert slot.name in names_kept_by_srun(fat, "--base", name)


def test_an_image_stays_in_use_while_a_launcher_holds_its_result(fat):
    class Result:
        pass

    key = fat.built().key
    result = Result()
    keep_in_use_with(result, str(fat.cache), key, 0.05)
    mark = fat.cache / "used" / key
    mark.unlink()
    wait_until(mark.exists)
