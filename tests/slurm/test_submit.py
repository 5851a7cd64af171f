"""Builder jobs, leases and cron, on a real cluster that has no accounting."""

import re
import shutil
import signal
import threading
from pathlib import Path

import pytest

from scripts.server import Handler
from tests.support.artifacts import read
from tests.support.driver import QUICK, REPOSITORY, wait_until
from tests.support.marks import first_is_quick


@pytest.fixture
def gate(web):
    """The download waits until this is set."""
    event = threading.Event()

    def serve_when_set(handler):
        if event.wait(120):
            Handler.do_GET(handler)

    web.tricks["note.tar.gz"] = serve_when_set
    yield event
    event.set()


def builders(fat, cluster, field="%i"):
    key = fat("key").stdout.strip()
    return cluster.jobs(f"fatsqsh-{key}", field)


@pytest.mark.stress
def test_twenty_callers_start_one_job_and_an_interrupt_cancels_nothing(fat, cluster, gate):
    first = fat.start("submit").wait_for("download: started")
    others = [fat.start("submit") for _ in range(10)]
    for call in others:
        call.wait_for("download: started")
    first.signal(signal.SIGINT)
    assert first.wait().code == 130
    others += [fat.start("submit") for _ in range(9)]
    gate.set()
    assert {call.wait().status for call in others} == {"hit"}
    assert {call.image for call in others} == {fat("lookup").image}
    assert len(builders(fat, cluster)) == 1
    assert fat("stats").builds == 1


def test_callers_at_the_same_moment_start_one_job(fat, cluster):
    calls = [fat.start("submit") for _ in range(20)]
    assert sorted(call.wait().status for call in calls) == ["built"] + ["hit"] * 19
    assert len(builders(fat, cluster)) == 1
    assert fat("stats").builds == 1


def test_the_builder_gets_a_snapshot_no_gpus_and_shows_no_secrets(fat, cluster, web):
    fat.recipe(QUICK + "[profiles.\"it's\"]\nfinish = ['''echo '$HOME `x`\nEND\n' > /more''']")
    fat.env |= {"FATSQSH_PROFILE": "it's", "FATSQSH_CACHE_DIR": fat.cache / "100%j of $it"}
    url = fat.env["FATSQSH_TARBALL"]
    fat.env["FATSQSH_TARBALL"] = url.replace("//", "//me:SECRET1@") + "?token=SECRET2"
    inside_a_job = {
        "SBATCH_GRES": "gpu:2",
        "SBATCH_GPUS": 2,
        "SLURM_GPUS": 2,
        "SBATCH_EXPORT": "NIL",
        "SBATCH_PARTITION": "gpu",
        "SLURM_JOB_ID": 999,
        "PYXIS_CONTAINER_IMAGE": "/none.sqsh",
    }
    options = [
        "--no-wait",
        "--sbatch-arg=--hold",
        "--cpus=3",
        "--time=9",
        "--mem=1G",
        "--partition=cpu",
        "--account=a",
    ]
    answer = fat("submit", *options, **inside_a_job)
    assert answer.status == "miss"
    assert answer.dependency == f"afterany:{answer.job_id}"

    show_everything = "scontrol show job $0; scontrol write batch_script $0 -; squeue -o %all"
    shown = cluster.run("sh", "-c", show_everything, answer.job_id)
    for unwanted in ("SECRET", "gres/gpu", "gres:gpu"):
        assert unwanted not in shown
    for wanted in ("CPUs/Task=3", "TimeLimit=00:09:00", "mem=1G", "Partition=cpu", "Account=a"):
        assert wanted in shown

    recipe = Path(fat.env["FATSQSH_RECIPE"]).read_text()
    fat.recipe("edited since")
    cluster.run("scontrol", "release", answer.job_id)
    assert cluster.wait_for_end(answer.job_id) == "COMPLETED"
    fat.recipe(recipe)
    hit = fat("submit", "--no-wait")
    assert hit.status == "hit"
    assert hit.key == answer.key
    assert hit.job_id == ""
    assert hit.dependency == ""
    assert fat.manifest(hit)["method"] == "graft"
    assert read(hit.image, "more") == "$HOME `x`\nEND\n\n"


@pytest.mark.stress
def test_a_job_can_depend_on_the_builder(fat, cluster):
    script = """eval "$(fatsqsh submit --no-wait)"
        sbatch --wait --dependency="$FATSQSH_DEPENDENCY" -p gpu --gpus=1 \\
            --wrap 'fatsqsh lookup --strict'"""
    assert fat.shell(f"set -euo pipefail; {script}; {script}").code == 0


def test_a_failing_recipe_is_relayed_and_then_remembered(fat, cluster):
    fat.recipe('[install]\nfinish = ["echo it broke; false"]')
    answer = fat("submit")
    assert answer.code == 0
    assert answer.status == "fallback"
    assert answer.cause == "recipe"
    assert "it broke" in answer.stderr
    assert fat("submit", "--strict").cause == "remembered"
    assert len(builders(fat, cluster)) == 1


@pytest.mark.stress
def test_a_cancelled_builder_cleans_up_and_gives_the_state(fat, cluster, gate):
    call = fat.start("submit").wait_for("download: started")
    cluster.run("scancel", *builders(fat, cluster))
    assert call.wait().status == "fallback"
    assert "CANCELLED" in call.reason
    assert list(fat.work.iterdir()) == []
    assert [name for name in fat.files() if name.startswith("tmp/")] == []


@pytest.mark.stress
def test_a_requeue_is_followed(fat, cluster, gate):
    call = fat.start("submit").wait_for("download: started")
    (job,) = builders(fat, cluster)
    cluster.run("scontrol", "requeue", job)
    call.wait_for("is PENDING (BeginTime)")
    gate.set()
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert call.wait().status == "built"


def test_the_timeout_falls_back_and_leaves_the_job(fat, cluster):
    answer = fat("submit", "--sbatch-arg", "--hold", "--timeout", "1s")
    assert answer.cause == "timeout"
    assert builders(fat, cluster, "%T") == ["PENDING"]
    assert fat("explain").state == "queued"


def test_a_caller_looks_once_more_before_it_falls_back(fat, cluster):
    call = fat.start("submit", "--sbatch-arg=--hold").wait_for("is PENDING")
    fat.built()
    cluster.run("scancel", *builders(fat, cluster))
    assert call.wait().status == "hit"


SEES_ANOTHER_TARBALL = """sh -c 'cp app.tar.gz new; mv -f new app.tar.gz; exec fatsqsh "$@"' sh"""


@pytest.mark.parametrize(
    "options, named",
    first_is_quick(
        [
            (["--partition", "none"], "invalid partition"),
            (["--time", "600"], "cannot start: it is PENDING (Partition"),
            (["--builder-command", "/none/fatsqsh"], "name one that runs there"),
            (["--builder-command", SEES_ANOTHER_TARBALL], "shared file system"),
        ]
    ),
)
def test_a_builder_that_cannot_work(fat, cluster, options, named):
    answer = fat("submit", *options)
    assert answer.status == "fallback"
    assert answer.cause == "slurm"
    assert named in answer.stderr


def test_leases_hold_while_a_job_is_pending_or_running(fat, cluster):
    keys = [fat.built("--tarball-id", name).key for name in "abc"]
    held = fat.shell("sbatch --parsable --hold --wrap true").stdout
    assert fat("lease", keys[0][:8], "--job", held).cluster == "tests"
    job = "fatsqsh lookup --tarball-id b; sleep 600"
    running = fat.shell(f"sbatch --parsable --wrap '{job}'").stdout.strip()
    wait_until(lambda: list(fat.cache.glob(f"used/*.tests.{running}")))
    fat("lease", keys[2], "--job", "5", "--cluster", "elsewhere")

    def spared_after(days):
        fat.age(days)
        return {item["name"] for item in fat("prune").spared if "leased" in item["reason"]}

    assert spared_after(29) == set(keys)
    assert all(image["leases"] for image in fat("list").images)
    assert spared_after(31) == set(keys[:2])
    cluster.run("scancel", held.strip(), running)
    cluster.wait_for_end(running)
    assert spared_after(8) == set()
    assert fat.files() == []


def test_the_scrontab_entry_as_a_job(fat, cluster, installed):
    """Debian's Slurm has no scrontab, which would make the same batch script of it."""
    fat.built()
    fat.age(8)
    text = (REPOSITORY / "scripts/cron/scrontab").read_text()
    text = text.replace("/opt/fatsqsh/bin", str(installed))
    text = text.replace("/scratch/fat", str(fat.cache))
    text = text.replace("#SCRON", "#SBATCH")
    text = text.replace("17 * * * * ", "")
    text = text.replace("free 10", "free 0")  # this disk may have less than 10% free
    script = fat.write("job", f"#!/bin/sh\n{text}")
    assert fat.spawn("sbatch", "--wait", "--export=NONE", script).wait().code == 0
    assert (fat.tmp_dir / "fatsqsh-prune.log").read_text() == ""
    assert fat.files() == []


def test_doctor_says_whether_pyxis_mounts_images(fat, cluster):
    (finding,) = [finding for finding in fat("doctor").findings if finding["check"] == "pyxis"]
    assert finding["state"] == "warning"
    assert re.search("use_squashfuse=1|install pyxis", finding["fix"])


def test_a_builder_that_can_never_start_is_not_joined(fat, cluster):
    held = fat("submit", "--no-wait", "--sbatch-arg=--hold")
    cluster.run("scontrol", "hold", held.job_id)  # by root, so that only root can release it
    assert fat("submit").status == "built"


def test_a_builder_that_can_never_start_is_cancelled(fat, cluster):
    # Slurm gives either reason, depending on which of its schedulers has seen the job.
    assert re.search("Partition(TimeLimit|Config)", fat("submit", "--time=600").reason)
    assert builders(fat, cluster, "%T") == ["CANCELLED"]
    assert fat("submit").status == "built"


def test_a_builder_that_fails_for_one_caller_does_not_fail_who_joined_it(fat, cluster):
    fat.recipe('[install]\nsecrets = ["TOKEN"]\nfinish = ["test $TOKEN = right"]')
    first = fat.start("submit", "--sbatch-arg=--hold", TOKEN="wrong").wait_for("is PENDING")
    second = fat.start("submit", TOKEN="right").wait_for("is PENDING")
    cluster.run("scontrol", "release", *builders(fat, cluster))
    assert second.wait().status == "built"
    assert "failed" in second.stderr
    first.wait()


@pytest.mark.parametrize(
    "options, limit",
    [([], "1:00:00"), (["--partition=gpu"], "2:10:00"), (["--sbatch-arg=-pgpu,cpu"], "1:00:00")],
)
def test_the_default_time_limit_fits_the_partition(fat, cluster, options, limit):
    fat("submit", "--no-wait", "--sbatch-arg=--hold", *options)
    assert builders(fat, cluster, "%l") == [limit]


def test_a_url_that_changes_under_the_builder_gives_the_new_image(fat, cluster, web):
    def serve_and_change(handler):
        Handler.do_GET(handler)
        del web.tricks["note.tar.gz"]
        web.put("note.tar.gz", {"App/note": "another"})

    web.tricks["note.tar.gz"] = serve_and_change
    answer = fat("submit")
    assert answer.status == "built"
    assert read(answer.image, "note") == "another"


@pytest.mark.parametrize(
    "wrapper",
    [
        'echo Hello; "$@"; echo Bye',
        '"$@"; echo 4000',
        'echo "Job $("$@") is queued"',
        '"$@"; false',
    ],
)
def test_a_wrapper_around_sbatch(fat, cluster, wrapper):
    fat.fake("sbatch", f'set -- {shutil.which("sbatch")} "$@"; {wrapper}')
    answer = fat("submit", "--no-wait", "--sbatch-arg=--hold")
    assert builders(fat, cluster) == [answer.job_id]
