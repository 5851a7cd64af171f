"""`fatsqsh srun` and the example job, with real pyxis and Enroot as they are by default."""

import json
import random
import re
import shutil
import signal
import zlib
from base64 import b64decode

import pytest

from tests.support.cluster import NEEDS_PYXIS
from tests.support.driver import BUILDS_ON_NODE, QUICK, REPOSITORY

pytestmark = NEEDS_PYXIS

# Prints what a task sees, as one line. "own" is what must differ between tasks. The line is
# compressed, since srun may mix the lines of two tasks if they have over 1,024 bytes.
DESCRIBE = """
import base64, importlib.metadata, json, os, pathlib, re, zlib
varying = "FATSQSH_(IMAGE|STATUS|CACHE_DIR)|SKIP_|S(LURM|RUN)|_SLURM|ENROOT|JIT"
varying += "|CUDA_|GPU_|ROCR_|ZE_|TMPDIR"
view = {
    "packages": sorted((each.name, each.version) for each in importlib.metadata.distributions()),
    "files": sorted(map(str, pathlib.Path("/tmp/src").rglob("*"))),
    "variables": {name: text for name, text in os.environ.items() if not re.match(varying, name)},
    "own": [os.environ["SLURMD_NODENAME"], os.environ["JIT"], os.path.isdir(os.environ["JIT"])],
    "skip": os.environ["SKIP_INSTALL"],
}
os.write(1, base64.b64encode(zlib.compress(json.dumps(view).encode())) + b"\\n")
"""


@pytest.fixture(autouse=True)
def with_a_fat_image(fat):
    fat.env["FATSQSH_LAYERED"] = "0"


def in_a_job(fat, *words, **env):
    allocation = ["salloc", "-Q", "-p", "gpu", "-N2", "-n4"]
    return fat.spawn(*allocation, *fat.program, "srun", *words, **env).wait()


@pytest.mark.parametrize(
    "shape, tasks", [(["-N1", "-n1"], 1), (["-N", "2", "--ntasks-per-node=2"], 4)]
)
@pytest.mark.stress
def test_every_task_sees_the_same_on_a_hit_and_on_a_fallback(fat, cluster, app, shape, tasks):
    fat.recipe('[install]\nsource-dir = "/tmp/src"\n[job-env]\nJIT = "/tmp/jit-{job}-{rank}"')
    seen = []
    for skip, cache in (("1", fat.cache), ("0", "/proc/none")):
        done = in_a_job(
            fat, *shape, "--", "python3", "-c", DESCRIBE, FATSQSH_CACHE_DIR=cache, SKIP_INSTALL="1"
        )
        assert done.code == 0, done
        views = [json.loads(zlib.decompress(b64decode(line))) for line in done.stdout.splitlines()]
        own = [view.pop("own") for view in views]
        skips = {view.pop("skip") for view in views}
        nodes, directories, made = zip(*own, strict=True)
        assert len(set(directories)) == tasks
        assert all(made)
        assert skips == {skip}
        installs = 0
        if skip == "0":
            installs = len(set(nodes))
        assert done.stderr.count(BUILDS_ON_NODE) == installs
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


def test_a_build_that_fails_on_one_node_ends_the_step_on_all(fat, cluster):
    enroot = shutil.which("enroot-nsenter")
    fat.fake("enroot-nsenter", f'[ "$SLURMD_NODENAME" = n1 ] && exec {enroot} "$@"')
    fat.fake("unsquashfs", "echo 'a broken node'; exit 1")
    done = in_a_job(fat, "-N2", "-n4", "--cache-dir=/proc/none", "--", "sleep", "3000")
    assert done.code != 0
    assert "a broken node" in done.stderr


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
    assert BUILDS_ON_NODE not in done.stderr


@pytest.mark.parametrize(
    "case, expected", [("hit", "1 one"), ("fallback", "0 own"), ("missing", "0 own")]
)
@pytest.mark.stress
def test_the_example_job(fat, cluster, web, case, expected):
    directory = shutil.copytree(REPOSITORY / "scripts/slurm", fat.tmp_dir / "my ci")
    (directory / "install.sh").write_text("#!/bin/sh\necho own > /note")
    (directory / "install.sh").chmod(0o755)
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


@pytest.mark.stress
def test_steps_of_one_job_and_key_share_a_named_container(fat, cluster):
    step = "fatsqsh srun -w n1 --container-name=w"
    count = "-- sh -c 'printf x >>/steps; cat /steps; echo'"
    script = f"{step} {count}; {step} {count}; {step} --tarball-id=other {count}"
    for _ in range(2):
        done = fat.spawn("salloc", "-Q", "-w", "n1", "sh", "-ec", script).wait()
        assert done.stdout.split() == ["x", "xx", "x"], done


def containers_on(fat, node):
    return fat.spawn("srun", "-w", node, "enroot", "list").wait().stdout


def test_a_name_outside_a_job_leaves_no_container(fat, cluster):
    before = containers_on(fat, "n1")
    assert fat("srun", "-w", "n1", "--container-name=w", "--", "cat", "/note").stdout == "one"
    assert containers_on(fat, "n1") == before


def test_under_salloc_a_node_of_the_job_builds(fat, cluster):
    # This builder notes where it runs.
    note_node = f"""sh -c 'echo $SLURMD_NODENAME >{fat.tmp_dir}/node; exec fatsqsh "$@"' sh"""
    done = in_a_job(fat, "--builder-command", note_node, "-N1", "-n1", "--", "cat", "/note")
    assert done.stdout == "one", done
    assert BUILDS_ON_NODE not in done.stderr
    assert (fat.tmp_dir / "node").read_text().strip() in ("n1", "n2")
    assert fat("stats").builds == 1


def test_a_mount_with_spaces_on_both_sides(fat, cluster):
    mine = fat.write("my files/mine", "two")
    done = fat(
        "srun", f"--container-mounts={mine.parent},{mine}:/a b/c", "--", "cat", mine, "/a b/c"
    )
    assert done.stdout == "twotwo", done


@pytest.mark.parametrize("cache, skip", [("cache", "1"), ("/proc/none", "0")])
@pytest.mark.stress
def test_a_recipe_longer_than_a_variable(fat, cluster, web, cache, skip):
    fat.recipe(long_recipe())
    fat.env["FATSQSH_CACHE_DIR"] = cache
    show = "echo $SKIP_INSTALL $(cat /note)"
    done = fat("srun", "--export=NONE", "--", "sh", "-c", show)
    assert done.stdout == f"{skip} one\n", done
    assert fat("run", "--", "sh", "-c", show).stdout == f"{skip} one\n"


def long_recipe():
    """2,000 lines that do not compress, and that their markers keep pip from installing."""
    numbers = random.Random(1)
    lines = [f"p{numbers.randbytes(70).hex()}; python_version < '3'" for _ in range(2000)]
    return f"{QUICK}packages = {json.dumps(lines)}\n"


def test_the_example_job_installs_unpacked_where_pyxis_mounts(fat, mounting_pyxis):
    """An upgrade removes a directory of the image, and that fails on a mounted one."""
    for name in ("example.sbatch", "prologue.sh"):
        shutil.copy(REPOSITORY / "scripts/slurm" / name, fat.tmp_dir)
    fat.write("install.sh", "#!/bin/sh\nrm -r /etc/pam.d && echo own >/note").chmod(0o755)
    before = containers_on(fat, "n1,n2")
    line = "sbatch -Q --wait -o out example.sbatch cat /note; cat out"
    done = fat.shell(line, FATSQSH_CACHE_DIR="/proc/none")
    assert re.search("^own", done.stdout, re.MULTILINE), done
    assert containers_on(fat, "n1,n2") == before
