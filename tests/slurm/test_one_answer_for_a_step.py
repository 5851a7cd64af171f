"""`enter` asks the tarball's server, once for all the nodes of a step."""

from tests.support.job_steps import ENTER, SHOW, srun


def test_enter_sees_a_replaced_tarball_with_one_question_for_a_step(fat, web, layered):
    def questions():
        return [headers for headers in web.asked_for("note") if "Range" in headers]

    step = srun(fat, "-N2", "--ntasks-per-node=2", *ENTER, "--", *SHOW)
    assert step.stdout == "1 one\n" * 4, step
    assert len(questions()) == 1

    web.put("note.tar.gz", {"App/note": "two"})
    assert srun(fat, *ENTER, "--offline", "--", *SHOW).stdout == "1 one\n"
    step = srun(fat, "-N2", *ENTER, "--", *SHOW)
    assert step.stdout == "0 two\n" * 2, step
    assert len(questions()) == 2


def test_a_late_node_gets_the_build_that_the_first_one_got(fat, web, layered):
    late = 'while [ "$SLURM_NODEID" = 1 ] && [ ! -e rebuilt ]; do sleep 0.1; done; exec "$@"'
    step = fat.spawn("srun", "-N2", "sh", "-c", late, "-", *ENTER, "--", *SHOW).wait_for("1 one")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.built()
    fat.write("rebuilt", "")
    assert step.wait().stdout == "1 one\n" * 2, step
