"""When the cache fails under Slurm and pyxis, each node builds for itself."""

import re
import shutil

import pytest

from tests.support.artifacts import read
from tests.support.checkouts import Checkout
from tests.support.cluster import NEEDS_PYXIS
from tests.support.driver import BUILDS_ON_NODE, NO_CACHE, QUICK, WITH_A_LAYER, wait_until
from tests.support.job_steps import ENTER, SHOW, srun

TWO_NODES = ["salloc", "-Q", "-p", "gpu", "-N2", "-n2", "--ntasks-per-node=1"]
FROM_THE_API = """
import fatsqsh, os, subprocess, sys
result = fatsqsh.build()
line = ["srun", *result.srun_args, *sys.argv[1:], *result.command(["sh", "-c", "cat note; echo"])]
sys.exit(subprocess.call(line, env=os.environ | result.env))
"""


def leftovers(fat):
    return [*fat.work.iterdir(), *fat.shell("find /tmp -maxdepth 1 -name 'fatsqsh-*.sqsh'").stdout]


def test_a_fallback_starts_in_a_directory_that_its_build_makes(fat, cluster):
    options = [NO_CACHE, "--container-workdir=/opt/src/App"]
    done = fat.spawn(*TWO_NODES, *fat.program, "srun", *options, "--", "cat", "note").wait()
    assert done.stdout == "oneone", done
    assert done.stderr.count(BUILDS_ON_NODE) == 2
    wait_until(lambda: not leftovers(fat))


@NEEDS_PYXIS
@pytest.mark.parametrize("cache, builds", [("cache", 0), ("/proc/none", 2)])
def test_the_api_on_two_nodes_with_options_for_pyxis(fat, cluster, installed, cache, builds):
    python = [installed / "python", "-c", FROM_THE_API, "--container-workdir=/opt/src/App"]
    done = fat.spawn(*TWO_NODES, *python, FATSQSH_CACHE_DIR=cache).wait()
    assert done.stdout.split() in (["one", "one"], ["oneone"]), done
    assert done.stderr.count(BUILDS_ON_NODE) == builds
    wait_until(lambda: not fat.shell("find /dev/shm -name 'fatsqsh-*'").stdout)


@NEEDS_PYXIS
def test_options_that_cannot_reach_the_nodes_stop_the_step(fat, cluster, installed):
    fat.write("broken/sbcast", "#!/bin/sh\nexit 1\n").chmod(0o755)
    path = f"{fat.tmp_dir}/broken:{fat.env['PATH']}"
    python = [installed / "python", "-c", FROM_THE_API, "--container-workdir=/opt/src/App"]
    done = fat.spawn(*python, FATSQSH_CACHE_DIR="/proc/none", PATH=path).wait()
    assert done.code != 0
    assert "did not reach the nodes" in done.stderr
    assert BUILDS_ON_NODE not in done.stderr


@NEEDS_PYXIS
def test_with_a_flag_that_only_pyxis_has_each_node_builds_a_fat_image(fat, cluster):
    save = f"--container-save={fat.tmp_dir}/saved.sqsh"
    script = f"""fatsqsh srun {NO_CACHE} --container-entrypoint-log -- sh -c '{SHOW[-1]}'
        fatsqsh srun {NO_CACHE} -N1 -n1 {save} -- sh -c 'echo two >/written'"""
    done = fat.spawn(*TWO_NODES, "sh", "-ec", script).wait()
    assert done.stdout == "0 one\n0 one\n", done
    assert read(fat.tmp_dir / "saved.sqsh", "written") == "two\n"
    wait_until(lambda: not leftovers(fat))

    outside = fat("srun", NO_CACHE, save, "--", "true")
    assert outside.code == 1
    assert "sbatch or salloc" in outside.stderr


def test_a_recipe_that_failed_is_not_tried_again_on_the_nodes(fat, cluster, installed):
    fat.recipe('[install]\nfinish = ["echo the mistake; false"]')
    calls = [
        fat("srun", "-J", "never", "--", "true"),
        fat("run", "--", "true"),
        srun(fat, *ENTER, "--", "true"),
        fat.spawn(installed / "python", "-c", FROM_THE_API).wait(),
    ]
    for call in calls:
        assert call.code == 1, call
        assert "the mistake" in call.stderr
        assert re.search(r"full log: /\S+", call.stderr), call
        assert BUILDS_ON_NODE not in call.stderr
    assert cluster.jobs("never") == []


def test_a_miss_reuses_the_shared_layers_and_leases_them(fat, cluster):
    fat.recipe(QUICK + 'setup = ["cat /proc/sys/kernel/random/uuid >/layer"]')
    layer = fat.built("--layered").layers[1]
    done = srun(fat, *ENTER, "--tarball-id=next", "--", "cat", "/layer")
    assert done.stdout == read(layer, "layer"), done
    assert BUILDS_ON_NODE in done.stderr
    assert list(fat.cache.glob("used/deps-*.lease.*"))
    assert len(fat("list").images) == 1


def test_steps_that_share_a_container_fall_back_once(fat, cluster):
    step = f"fatsqsh srun {NO_CACHE} --container-name=w -- sh -c 'printf x >>/note; cat /note'"
    done = fat.spawn("salloc", "-Q", "-w", "n1", "sh", "-ec", f"{step}; {step}").wait()
    assert done.stdout == "onexonexx", done
    assert done.stderr.count(BUILDS_ON_NODE) == 1


def test_a_node_without_fuse_falls_back_too(fat, cluster):
    fat.recipe(WITH_A_LAYER)
    for program in ("squashfuse", "squashfuse_ll"):
        fat.fake(program, "echo 'fuse: device not found' >&2; exit 1")
    show = ["cat", "/layer", "/note"]
    done = fat.spawn(*TWO_NODES, *fat.program, "srun", NO_CACHE, "-n1", "-N1", "--", *show).wait()
    assert done.stdout == "1\none", done
    assert "the plain way" in done.stderr


def test_a_fallback_gets_the_secrets_and_its_job_does_not(fat, cluster, web):
    fat.recipe('[install]\nsecrets = ["TOKEN"]\nfinish = ["echo ${#TOKEN} >/note"]')
    secrets = {"TOKEN": "CANARY-token", "FATSQSH_TARBALL_HEADER": "Job-Token: CANARY-header"}
    show = ["sh", "-c", "cat /note; env"]
    done = fat("srun", NO_CACHE, "--export=NONE", "--", *show, **secrets)
    assert done.stdout.startswith("12\n"), done
    assert "CANARY" not in done.stdout + done.stderr
    assert "CARRIED" not in done.stdout
    assert [headers["Job-Token"] for headers in web.asked_for("note")] == ["CANARY-header"]


@NEEDS_PYXIS
def test_a_fallback_that_pyxis_would_save_is_searched_for_secrets(fat, cluster):
    fat.recipe('[install]\nsecrets = ["TOKEN"]\nfinish = ["echo $TOKEN >/note"]')
    call = [*fat.program, "srun", NO_CACHE, f"--container-save={fat.tmp_dir}/saved.sqsh", "--"]
    done = fat.spawn("salloc", "-Q", *call, "true", TOKEN="CANARY-token").wait()
    assert done.code == 1
    assert "TOKEN" in done.stderr
    assert not (fat.tmp_dir / "saved.sqsh").exists()


def test_a_fallback_finds_the_registrys_login_when_nothing_is_exported(fat, cluster, push):
    options = [NO_CACHE, "--export=NONE", "--base", push("private:1", "one")]
    done = fat("srun", *options, "--", "sh", "-c", "echo $BASE")
    assert done.stdout == "one\n", done
    assert BUILDS_ON_NODE in done.stderr


@pytest.mark.parametrize("is_built_meanwhile", [False, True])
def test_a_queued_fallback_runs_the_checkout_of_its_call(fat, cluster, is_built_meanwhile):
    checkout = Checkout(fat, {"App/note": "one"}).use()
    options = ["--builder-partition=absent", "--hold", "-J", "waits"]
    call = fat.start("srun", *options, "--", "cat", "/note").wait_for("queued")
    if is_built_meanwhile:  # that removes the snapshot
        fat.built()
    shutil.rmtree(checkout.path)
    cluster.run("scontrol", "release", *cluster.jobs("waits")[-1:])
    assert call.wait().stdout == "one", call
    assert (BUILDS_ON_NODE in call.stderr) != is_built_meanwhile
