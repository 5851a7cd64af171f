"""`enter` and the importer ask their servers once for all the nodes of a step."""

import pytest

from tests.support.cluster import NEEDS_IMPORTER
from tests.support.job_steps import ENTER, SHOW, srun


def test_enter_sees_a_replaced_tarball_with_one_question_for_a_step(fat, web, layered):
    def questions():
        return [headers for headers in web.asked_for("note") if "Range" in headers]

    web.put("note.tar.gz", {"App/note": "two"})
    assert srun(fat, *ENTER, "--offline", "--", *SHOW).stdout == "1 one\n"
    step = srun(fat, "-N2", *ENTER, "--", *SHOW)
    assert step.stdout == "0 two\n" * 2, step
    assert len(questions()) == 1


def test_a_late_node_gets_the_build_that_the_first_one_got(fat, web, layered):
    late = 'while [ "$SLURM_NODEID" = 1 ] && [ ! -e rebuilt ]; do sleep 0.1; done; exec "$@"'
    step = fat.spawn("srun", "-N2", "sh", "-c", late, "-", *ENTER, "--", *SHOW).wait_for("1 one")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.built()
    fat.write("rebuilt", "")
    assert step.wait().stdout == "1 one\n" * 2, step


@pytest.mark.stress
def test_each_command_of_an_interactive_step_asks_anew(fat, web, layered):
    show = "fatsqsh enter -- sh -c 'echo note $(cat /note)'"
    shell = f"{show}; until [ -e replaced ]; do sleep 0.1; done; {show}"
    on_a_terminal = ["python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    task = f'[ "$SLURM_PROCID" != 0 ] || {{ {shell}; }}'
    step = fat.spawn(*on_a_terminal, "srun", "-N2", "--pty", "sh", "-c", task).wait_for("note one")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.write("replaced", "")
    assert "note two" in step.wait().stdout, step


@NEEDS_IMPORTER
def test_pyxis_sends_one_head_for_a_step(fat, cluster, push, registry_on_cluster, installed):
    name = push("one-head:1", "one")
    fat("import", name)
    before = registry_on_cluster.manifest_requests()
    with cluster.pyxis_options(f"importer={installed}/fatsqsh-importer"):
        image = f"--container-image={name.replace('/', '#', 1)}"
        step = srun(fat, "-N2", image, "sh", "-c", "echo $BASE")
    assert step.stdout == "one\n" * 2, step
    assert registry_on_cluster.manifest_requests() == [*before, "HEAD"]
