"""`fatsqsh srun` and the example job, with real pyxis and Enroot as they are by default."""

import json
import shutil
import signal

import pytest

from tests.support.cluster import PYXIS
from tests.support.driver import QUICK, REPOSITORY

pytestmark = [
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(not PYXIS, reason="pyxis is not installed"),
]

# Prints what a task sees, as one line. "own" is what must differ between tasks.
DESCRIBE = """
import importlib.metadata, json, os, pathlib, re
varying = "FATSQSH_(IMAGE|STATUS|CACHE_DIR)|SKIP_|S(LURM|RUN)|_SLURM|ENROOT|JIT"
varying += "|CUDA_|GPU_|ROCR_|ZE_|TMPDIR"
view = {
    "packages": sorted((each.name, each.version) for each in importlib.metadata.distributions()),
    "files": sorted(map(str, pathlib.Path("/tmp/src").rglob("*"))),
    "variables": {name: text for name, text in os.environ.items() if not re.match(varying, name)},
    "own": [os.environ["SLURMD_NODENAME"], os.environ["JIT"], os.path.isdir(os.environ["JIT"])],
    "skip": os.environ["SKIP_INSTALL"],
}
os.write(1, (json.dumps(view) + "\\n").encode())
"""


def in_a_job(fat, *words, **env):
    allocation = ["salloc", "-Q", "-p", "gpu", "-N2", "-n4"]
    return fat.spawn(*allocation, *fat.program, "srun", *words, **env).wait()


@pytest.mark.parametrize(
    "shape, tasks", [(["-N1", "-n1"], 1), (["-N", "2", "--ntasks-per-node=2"], 4)]
)
def test_every_task_sees_the_same_on_a_hit_and_on_a_fallback(fat, cluster, app, shape, tasks):
    fat.recipe('[install]\nsource-dir = "/tmp/src"\n[job-env]\nJIT = "/tmp/jit-{job}-{rank}"')
    seen = []
    for skip, cache in (("1", fat.cache), ("0", "/proc/none")):
        done = in_a_job(
            fat, *shape, "--", "python3", "-c", DESCRIBE, FATSQSH_CACHE_DIR=cache, SKIP_INSTALL="1"
        )
        assert done.code == 0, done
        views = [json.loads(line) for line in done.stdout.splitlines()]
        own = [view.pop("own") for view in views]
        skips = {view.pop("skip") for view in views}
        nodes, directories, made = zip(*own, strict=True)
        assert len(set(directories)) == tasks
        assert all(made)
        assert skips == {skip}
        installs = 0
        if skip == "0":
            installs = len(set(nodes))
        assert done.stderr.count("is not baked") == installs
        seen += views
    for view in seen:
        assert view == seen[0]
    assert ["app", "1.0"] in seen[0]["packages"]
    assert "/tmp/src/App/src/main.py" in seen[0]["files"]


def test_outside_an_allocation_a_cpu_job_builds_first(fat, cluster):
    command = ["sh", "-c", 'cat /note; echo " $1"; exit 5', "sh", "a $b"]
    done = fat(
        "srun", "--builder-partition=cpu", "-p", "gpu", "--gpus=1", "-J", "after", "--", *command
    )
    assert done.code == 5
    assert done.stdout == "one a $b\n"
    key = fat("key").stdout.strip()
    (builder,) = cluster.jobs(f"fatsqsh-{key}", "%i %P")
    builder_id, partition = builder.split()
    assert partition == "cpu"
    assert int(builder_id) < int(cluster.jobs("after")[0])


def test_signals_reach_the_command(fat, cluster):
    until_signalled = "trap 'exit 9' USR1; echo ready; while :; do sleep 0.1; done"
    call = fat.start("srun", "--", "sh", "-c", until_signalled)
    call.wait_for("ready").signal(signal.SIGUSR1)
    assert call.wait().code == 9


def test_an_install_that_fails_on_one_node_ends_the_step_on_all(fat, cluster):
    # The step fails on node n2, which it learns from its parent's environment. The recipe may be
    # in that environment too, so the brackets keep the pattern from matching itself.
    fat.recipe(
        '[install]\nfinish = ["case $(cat /proc/$PPID/environ) in *NODENAME=n[2]*) false; esac"]'
    )
    done = in_a_job(fat, "-N2", "-n4", "--cache-dir=/proc/none", "--", "sleep", "3000")
    assert done.code != 0
    assert done.stderr.count("failed with status") == 1


def test_the_users_own_pyxis_options_and_export_none(fat, cluster):
    fat.tarball({"App/note": "one"}, "odd,name:$x/app.tgz")
    fat.write("my files/mine", "two")
    options = [
        "--container-mounts",
        f"{fat.tmp_dir}/my files:/ci",
        "--container-env=HOME",
        "--cache-dir=/proc/none",
    ]
    done = in_a_job(
        fat, "-N1", "-n1", *options, "--", "cat", "/note", "/ci/mine", SLURM_EXPORT_ENV="NONE"
    )
    assert done.stdout == "onetwo", done


def test_a_container_of_the_same_name_is_never_reused(fat, cluster):
    fat.built()
    script = """srun --container-image=$FATSQSH_BASE --container-name=ci true
        fatsqsh srun --container-name=ci -- cat /note"""
    done = fat.spawn("salloc", "-Q", "sh", "-ec", script).wait()
    assert done.stdout == "one"
    assert "not baked" not in done.stderr


@pytest.mark.parametrize(
    "case, expected", [("hit", "1 one"), ("fallback", "0 one"), ("missing", "0 own")]
)
def test_the_example_job(fat, cluster, web, case, expected):
    directory = shutil.copytree(REPOSITORY / "scripts/slurm", fat.tmp_dir / "my ci")
    (directory / "install.sh").write_text("echo own > /note")
    fat.recipe(QUICK)
    if case == "fallback":
        fat.env["FATSQSH_CACHE_DIR"] = "/proc/none"
    if case == "missing":  # fatsqsh is not installed
        fat.env["PATH"] = "/usr/local/bin:/usr/bin"
    submit = """cd 'my ci'
        sbatch --wait -p gpu -o ../out example.sbatch sh -c 'echo $SKIP_INSTALL $(cat /note)'"""
    job = fat.shell(submit)
    output = (fat.tmp_dir / "out").read_text()
    assert job.code == 0, output
    assert output.splitlines()[-1] == expected
