"""`fatsqsh enter` and `srun --launcher enroot`: what the tasks of a step get."""

import json
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.support.checkouts import Checkout
from tests.support.driver import BUILDS_ON_NODE, wait_until
from tests.support.job_steps import ENTER, SHOW, srun
from tests.support.marks import first_is_quick

WHERE = """
import json, os
root = os.stat("/")
view = [os.environ["SLURMD_NODENAME"], os.readlink("/proc/self/ns/mnt"), root.st_dev]
os.write(1, (json.dumps([view, os.environ["SLURM_PROCID"]]) + "\\n").encode())
"""


def test_sixteen_tasks_share_a_container_on_each_node_and_one_question(fat, cluster, web):
    fat.built("--layered")
    web.requests.clear()
    done = srun(fat, "-N2", "-n16", *ENTER, "--strict", "--", "python3", "-c", WHERE)
    assert done.code == 0, done
    assert done.stderr == ""
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert sorted(int(rank) for _, rank in lines) == list(range(16))
    assert len({tuple(view) for view, _ in lines}) == 2
    assert len(web.requests) == 1
    assert fat("stats").hits == 2


def test_without_pyxis_a_builder_job_runs_first_and_then_the_step(fat, cluster, runtime):
    with cluster.without_pyxis():
        done = fat("srun", "-N2", "-n4", "--export=NONE", "--", *SHOW)
    assert done.stdout == "1 one\n" * 4, done
    assert cluster.jobs(f"fatsqsh-{fat('key').stdout.strip()}")


def test_submitted_layers_serve_a_later_step(fat, cluster):
    submitted = fat("submit", "--layered")
    assert submitted.status == "built"
    assert len(submitted.layers) > 1
    assert fat("srun", "--layered", "--", *SHOW).stdout == "1 one\n"
    assert not list(fat.cache.glob("fat-*"))
    assert fat("stats").builds == 1


def test_a_miss_installs_once_on_each_node(fat, cluster, runtime):
    done = srun(fat, "-N2", "-n4", *ENTER, "--", *SHOW)
    assert done.stdout == "0 one\n" * 4, done
    assert done.stderr.count(BUILDS_ON_NODE) == 2


@pytest.mark.parametrize("cache", ["--strict", "--cache-dir=/proc/none"])
@pytest.mark.stress
def test_a_package_and_the_callers_own_script(fat, cluster, web, cache):
    fat.recipe(None)
    fat.env["FATSQSH_TARBALL"] = None
    fat.write("train.py", "import left; open('model', 'w').write('trained')")
    done = fat("srun", "--layered", cache, "--package=left", "--", "python3", "train.py")
    assert done.code == 0, done
    assert (fat.tmp_dir / "model").read_text() == "trained"


@pytest.mark.parametrize("cache", ["--strict", "--cache-dir=/proc/none"])
@pytest.mark.stress
def test_a_large_checkout_does_not_fill_the_environment(fat, cluster, cache):
    """Long names that do not compress stand in for the number of files."""
    numbers = random.Random(1)
    files = {f"App/{numbers.randbytes(120).hex()}": "" for _ in range(800)}
    Checkout(fat, {"App/note": "one", **files}).use()
    fat.fake("srun", f'env >{fat.tmp_dir}/variables; exec {shutil.which("srun")} "$@"')
    done = fat("srun", cache, "--", "sh", "-c", "set -- App/*; echo $# $(cat /note)")
    assert done.stdout == "801 one\n", done
    if cache == "--strict":  # only a fallback without a snapshot needs the list of files
        assert (fat.tmp_dir / "variables").stat().st_size < 20_000


@pytest.mark.parametrize(
    "harm, is_edited", [("purged", False), ("damaged", False), ("purged", True)]
)
@pytest.mark.stress
def test_a_layer_that_is_lost_in_the_queue_is_built_from_the_same_files(
    fat, cluster, harm, is_edited
):
    checkout = Checkout(fat, {"App/note": "one"}).use()
    layer = Path(fat.built("--layered").layers[-1])
    name = f"lost-{harm}-{is_edited}"
    call = fat.start("srun", "--hold", "-J", name, "--", *SHOW).wait_for("queued")
    if is_edited:
        checkout.write({"App/note": "two"})
    if harm == "purged":
        for link in (layer, *fat.cache.glob("held/*")):
            link.unlink()
    else:
        with layer.open("r+b") as file:
            file.seek(96)  # what follows the superblock
            file.write(bytes(200))
    cluster.run("scontrol", "release", *cluster.jobs(name))
    assert call.wait().stdout == ("" if is_edited else "0 one\n"), call
    assert ("App/note in the checkout" in call.stderr) == is_edited


def test_a_node_without_fuse_unpacks_and_says_why(fat, cluster, layered, runtime):
    with cluster.without_fuse("n2"):
        done = srun(fat, "-N2", "-n4", *ENTER, "--", *SHOW)
    assert done.stdout == "1 one\n" * 4, done
    (note,) = done.stderr.splitlines()
    assert "unpacking" in note
    assert "/dev/fuse" in note


def test_a_node_that_cannot_mount_unpacks_and_says_why(fat, layered):
    complaint = "Squashfs image uses zstd compression"
    for program in ("squashfuse", "squashfuse_ll"):
        fat.fake(program, f'echo "{complaint}" >&2; exit 1')
    done = srun(fat, *ENTER, "--", *SHOW)
    assert done.stdout == "1 one\n", done
    assert complaint in done.stderr


def test_unpack_leaves_fuse_alone(fat, layered):
    done = fat("srun", "--unpack", "--", "cat", "/note", "/proc/self/mounts")
    assert done.stdout.startswith("one"), done
    assert "lowerdir=lower" not in done.stdout


@pytest.mark.parametrize("how", first_is_quick(["--layered", "--layered --unpack"]))
def test_steps_of_one_job_share_a_named_container(fat, layered, how):
    count = "-- sh -c 'printf x >>/steps; cat /steps; echo'"
    named = f"fatsqsh srun {how} --container-name=w {count}"
    direct = f"srun fatsqsh enter {how} --container-name=w {count}"
    requeued = f"SLURM_RESTART_COUNT=1 {direct}"
    script = f"{named}; {direct}; {requeued}"
    done = fat.spawn("salloc", "-Q", "-w", "n1", "sh", "-ec", script).wait()
    assert done.stdout.split() == ["x", "xx", "x"], done
    assert len(list(fat.work.glob("fatsqsh-named-*"))) == 2
    srun(fat, "-w", "n1", *ENTER, "--", "true")
    assert not list(fat.work.glob("fatsqsh-named-*"))


def test_a_step_joins_a_named_container_that_is_running(fat, cluster):
    Checkout(fat, {"App/note": "one"}).use()
    script = """
        mkfifo up
        fatsqsh srun --container-name=w -- sh -c 'echo on >/tmp/x; echo; sleep 999' >up &
        read line <up
        srun --overlap fatsqsh enter --container-name=w -- cat /tmp/x
        kill $!"""
    done = fat.spawn("salloc", "-Q", "-n1", "sh", "-ec", script).wait()
    assert done.stdout == "on\n", done


@pytest.mark.parametrize("line", ["srun fatsqsh enter", "fatsqsh srun --launcher=enroot"])
def test_another_option_of_pyxis_is_refused_by_name(fat, cluster, line):
    done = fat.shell(f"{line} --container-save=x.sqsh -- true")
    assert done.code == 2
    assert "--container-save is for pyxis alone" in done.stderr
    assert fat.files() == []


def test_a_mistake_on_the_node_fails_every_task(fat, layered):
    done = srun(fat, "-n3", *ENTER, "--container-mounts=/nowhere:/x", "--", "true")
    assert done.code == 2
    assert done.stderr.count("/nowhere does not exist") == 3


def test_doctor_names_the_launchers(fat, cluster):
    def launchers():
        findings = fat("doctor").findings
        return next(finding["detail"] for finding in findings if finding["check"] == "launchers")

    with cluster.without_pyxis():
        detail = launchers()
    assert "pyxis" not in detail
    assert "enroot, which mounts" in detail
    for driver in ("squashfuse", "squashfuse_ll"):
        fat.fake(driver, "exit 1")
    assert "enroot, which unpacks" in launchers()


def test_a_step_that_joins_has_its_own_variables_and_outlives_the_first(fat, cluster, layered):
    hook = '#!/bin/sh\necho "SIZE=$SLURM_STEP_ID $SLURM_NTASKS" >>"$ENROOT_ENVIRON"\n'
    later = """echo joined; until [ -e /ci/killed ]; do sleep 0.1; done
        echo ${SIZE:-1 2} $(cat /tmp/x /note); python3 -c 'import json' """
    script = """
        mkfifo up
        fatsqsh srun -n1 --container-name=w --container-mounts=.:/ci -- \\
            sh -c 'echo on >/tmp/x; echo; sleep 999' >up &
        read line <up
        fatsqsh srun -n2 --overlap --container-name=w -- sh -c "$LATER" """
    with (
        cluster.enroot_file("hooks.d/50-size.sh", hook) if shutil.which("enroot") else nullcontext()
    ):
        call = fat.spawn("salloc", "-Q", "-N1", "-n2", "sh", "-c", script, LATER=later)
        wait_until(lambda: call.stdout.count("joined") == 2 or call.code is not None)
    cluster.kill_step(0)
    fat.write("killed", "")
    assert call.wait().stdout == "joined\n" * 2 + "1 2 on one\n" * 2, call
    assert call.code == 0


def test_a_checkout_is_scanned_once_on_a_node(fat, cluster):
    Checkout(fat, {"App/note": "one"}).use()
    fat.built("--layered")
    fat.fake("git", f'echo "$@" >>{fat.tmp_dir}/asked; exec {shutil.which("git")} "$@"')
    done = srun(fat, "-N1", "-n4", *ENTER, "--container-name=w", "--", *SHOW)
    assert done.stdout == "1 one\n" * 4, done
    assert (fat.tmp_dir / "asked").read_text().count("--stage") == 1
