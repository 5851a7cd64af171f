"""A task of `fatsqsh enter` behaves as under srun alone, and its container leaves nothing."""

import re

import pytest

from tests.support.driver import wait_until
from tests.support.marks import first_is_quick

ENTER = ["fatsqsh", "enter", "--"]
# What a program inherits, besides its variables.
INHERITED = """
while read -r line; do
    case $line in Sig[BI]* | Umask*) echo "$line" ;; esac
done </proc/self/status
cd /proc/self/fd; echo *
cat; exit 7
"""
ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"


def test_input_status_and_inheritance_are_as_under_srun_alone(fat, layered):
    line = 'umask 027; echo typed | srun {} sh -c "$SCRIPT"'
    alone = fat.shell(line.format(""), SCRIPT=INHERITED)
    entered = fat.shell(line.format("fatsqsh enter --"), SCRIPT=INHERITED)
    assert entered.stdout.endswith("typed\n"), entered
    assert entered.stdout == alone.stdout
    assert entered.code == 7


def test_a_terminal(fat, layered, installed):
    script = "test -t 0 && test -t 1 && : </dev/tty && echo a terminal"
    line = ["fatsqsh", "srun", "--pty", "--", "sh", "-c", script]
    done = fat.spawn(installed / "python", "-c", ON_A_TERMINAL, *line).wait()
    assert "a terminal" in done.stdout, done


def test_a_task_can_still_read_its_image_as_it_handles_a_signal(fat, cluster, layered):
    script = "trap 'sleep 0.3; cat /note; exit 9' TERM; echo ready; while :; do sleep 0.1; done"
    call = fat.start("srun", "-J", "handles", "--", "sh", "-c", script).wait_for("ready")
    cluster.run("scancel", "--signal=TERM", "--name=handles")
    assert call.wait().stdout == "ready\none", call
    assert call.code == 9


def test_the_container_outlives_the_task_that_started_it(fat, layered):
    script = """
        if [ $SLURM_PROCID = 0 ]; then
            fatsqsh enter -- sh -c 'echo first >/tmp/mark' && touch ended
        else
            until [ -e ended ]; do sleep 0.1; done
            sleep 0.5
            fatsqsh enter -- cat /tmp/mark
        fi"""
    done = fat.spawn("srun", "-N1", "-n2", "sh", "-c", script).wait()
    assert done.stdout == "first\n", done


def victim(cluster, role):
    pattern = {
        "task": r"sh -c echo",
        "keeper": r"\S*python\S* .*fatsqsh enter",
        "squashfuse": r"\S*squashfuse",
    }[role]
    return next(pid for pid, words in cluster.processes().items() if re.match(pattern, words))


@pytest.mark.parametrize(
    "end", first_is_quick(["normal", "scancel", "task", "keeper", "squashfuse"])
)
def test_nothing_is_left(fat, cluster, layered, end):
    """A mount lies in a namespace that only the user's processes hold, and so ends with them."""
    script = "echo >/written; echo ready; while [ ! -e /ci/stop ] && cat /note; do sleep 0.1; done"
    mounts = f"--container-mounts={fat.tmp_dir}:/ci"
    call = fat.start("srun", "-N1", "-n2", mounts, "--", "sh", "-c", script)
    wait_until(lambda: call.stdout.count("ready") == 2 or call.code is not None)
    assert call.code is None, call
    if end == "scancel":
        cluster.run("scancel", "--user=first")
    elif end != "normal":
        cluster.run("kill", "-KILL", victim(cluster, end))
    if end not in ("scancel", "task"):
        fat.write("stop", "")
    call.wait()
    wait_until(lambda: not cluster.processes())
    assert fat.spawn("srun", *ENTER, "cat", "/note").wait().stdout == "one"
    wait_until(lambda: not cluster.processes())
    assert not list(fat.work.iterdir())
