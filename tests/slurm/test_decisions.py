"""A node runs what `fatsqsh srun` has decided, and no other image."""

import pytest

from tests.support.damage import flip_a_byte
from tests.support.driver import QUICK
from tests.support.job_steps import ENTER, SHOW, srun


@pytest.mark.stress
def test_a_new_tarball_that_fails_never_gives_the_previous_commit(fat, web):
    fat.env["FATSQSH_LAYERED"] = "1"
    fat.built()
    web.put("note.tar.gz", {"App/other": "two"})
    job = fat("srun", "--", *SHOW)
    assert "App/note" in job.stderr
    for call in (job, srun(fat, *ENTER, "--", *SHOW)):
        assert call.code != 0, call
        assert call.stdout == ""


@pytest.mark.stress
def test_a_moved_tag_never_gives_the_previous_base(fat, push):
    fat.env |= {"FATSQSH_LAYERED": "1", "FATSQSH_BASE": push("moved:1", "old")}
    fat.built()
    push("moved:1", "new")
    fat.age(1, "base/*.json")
    job = fat("srun", "--builder-partition=absent", "--", "sh", "-c", "echo $SKIP_INSTALL $BASE")
    assert "falling back" in job.stderr
    assert job.stdout == "0 new\n", job


@pytest.mark.stress
def test_a_queued_step_gets_the_build_that_it_was_answered_with(fat, cluster, web):
    fat.env["FATSQSH_LAYERED"] = "1"
    fat.built()
    call = fat.start("srun", "--hold", "-J", "decided", "--", *SHOW).wait_for("queued")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.built()
    cluster.run("scontrol", "release", *cluster.jobs("decided"))
    assert call.wait().stdout == "1 one\n", call


def test_a_builder_replaces_what_its_caller_turned_down(fat, web):
    """The server is silent just as the builder would ask it."""
    fat.built("--layered")
    web.put("note.tar.gz", {"App/note": "two"})
    fat.fake(
        "builder",
        '[ $1 = build ] && rm -r cache/changes && touch silent; exec fatsqsh "$@"',
    )

    def answer(handler):
        if "Range" in handler.headers and (fat.tmp_dir / "silent").exists():
            handler.send(503, b"")
        else:
            handler.send_file(web.directory / "note.tar.gz")

    web.tricks["note.tar.gz"] = answer
    job = fat("srun", "--layered", "--builder-command=builder", "--", *SHOW)
    assert job.stdout == "1 two\n", job


def test_strict_holds_on_the_node_and_the_next_request_builds(fat, cluster):
    fat.recipe(QUICK + 'setup = ["echo 1 >/layer"]')
    flip_a_byte(fat.built("--layered").layers[1])
    job = fat("srun", "--layered", "--strict", "--", *SHOW)
    assert (job.code, job.stdout) == (1, ""), job
    assert "is damaged" in job.stderr
    fat.built("--layered")
