"""`enter` and the importer ask their servers once for all the nodes of a step."""

from tests.support.cluster import NEEDS_IMPORTER
from tests.support.job_steps import ENTER, SHOW, srun


def questions(web):
    return [headers for headers in web.asked_for("note") if "Range" in headers]


def test_enter_sees_a_replaced_tarball_with_one_question_for_a_step(fat, web, layered):
    web.put("note.tar.gz", {"App/note": "two"})
    assert srun(fat, *ENTER, "--offline", "--", *SHOW).stdout == "1 one\n"
    step = srun(fat, "-N2", *ENTER, "--", *SHOW)
    assert step.stdout == "0 two\n" * 2, step
    assert len(questions(web)) == 1


def test_a_late_node_gets_the_build_that_the_first_one_got(fat, web, layered):
    late = 'while [ "$SLURM_NODEID" = 1 ] && [ ! -e rebuilt ]; do sleep 0.1; done; exec "$@"'
    step = fat.spawn("srun", "-N2", "sh", "-c", late, "-", *ENTER, "--", *SHOW).wait_for("1 one")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.built()
    fat.write("rebuilt", "")
    assert step.wait().stdout == "1 one\n" * 2, step


def test_each_call_of_a_steps_script_gets_a_new_answer_for_all_nodes(fat, web, layered):
    show = "fatsqsh enter -- sh -c 'echo $(cat /note)'"
    script = f"{show}; until [ -e replaced ]; do sleep 0.1; done; exec {show}"
    step = fat.spawn("srun", "-N2", "sh", "-c", script).wait_for("one\none\n")
    web.put("note.tar.gz", {"App/note": "two"})
    web.requests.clear()
    fat.write("replaced", "")
    assert step.wait().stdout.split() == ["one", "one", "two", "two"], step
    assert len(questions(web)) == 1


def test_a_node_that_asks_much_later_gets_no_old_answer(fat, web, layered):
    late = 'while [ "$SLURM_NODEID" = 1 ] && [ ! -e aged ]; do sleep 0.1; done; exec "$@"'
    step = fat.spawn("srun", "-N2", "sh", "-c", late, "-", *ENTER, "--", *SHOW).wait_for("1 one")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.age(1 / 24, "steps/*")
    fat.write("aged", "")
    assert step.wait().stdout == "1 one\n0 two\n", step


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
