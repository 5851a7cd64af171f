"""A team's own pyxis line, with `import`, the importer and the hook."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support import artifacts
from tests.support.cluster import NEEDS_IMPORTER, NEEDS_PYXIS, PYXIS
from tests.support.driver import QUICK, wait_until
from tests.support.job_steps import DESCRIBE, IMAGE, srun, view_of
from tests.support.marks import first_is_quick

pytestmark = NEEDS_PYXIS
IS_MOUNTED = '$(case $(cat /proc/mounts) in *"overlay / overlay"*) echo mounted;; esac)'
LIST_FILES = """
view["files"] = sorted(
    f"{path} {oct(status.st_mode)} {status.st_uid} {path.is_file() and status.st_size}"
    for top in ("usr", "etc", "opt", "bin", "note")
    for path in [pathlib.Path("/", top), *pathlib.Path("/", top).rglob("*")]
    for status in [path.lstat()]
)
view["writable"] = [os.access(path, os.W_OK) for path in ("/", "/usr", "/etc", "/tmp")]
pathlib.Path("/out", os.environ["SLURM_PROCID"]).write_text(json.dumps(view))
"""


@pytest.fixture
def stub(fat, hook):
    fat.recipe(QUICK + 'setup = ["rm -r /usr/lib/ssl"]')
    return f"--container-image={fat.built('--launcher=hook').image}"


def leftovers(cluster):
    return [line for line in cluster.processes().values() if "fuse" in line or ".hook" in line]


@pytest.mark.parametrize(
    "options",
    first_is_quick(
        [
            "--container-remap-root --container-writable",
            "--no-container-remap-root --container-readonly",
            "--container-entrypoint --container-writable --container-env=KEPT",
        ]
    ),
)
def test_a_task_gets_what_it_gets_on_the_fat_image(fat, cluster, base, site, hook, options):
    image = artifacts.changed_base(base, fat.tmp_dir / "torch.sqsh", IMAGE + "mkdir work")
    fat.env |= {"FATSQSH_BASE": image, "BOTH": "job", "KEPT": "job"}
    images = {"stub": fat.built("--launcher=hook").image, "fat": fat.built().image}
    script = f"""for kind in stub fat; do
        mkdir $kind
        eval image=\\$$kind
        srun --container-image=$image --container-mounts=./$kind:/out,/usr/share:/opt/a/b:ro \\
            {options} python3 -Bc "$DESCRIBE"
    done"""
    job = ["salloc", "-Q", "-N2", "-n2", "sh", "-ec", script]
    done = fat.spawn(*job, DESCRIBE=DESCRIBE + LIST_FILES, **images).wait()
    assert done.code == 0, done.stderr
    for rank in "01":
        ours, theirs = (view_of(fat.tmp_dir / kind / rank) for kind in images)
        for aspect in theirs:
            assert ours[aspect] == theirs[aspect]


def test_a_name_keeps_its_files_over_steps_and_can_be_joined_and_saved(fat, cluster, stub):
    script = f"""
    step="srun --overlap --container-writable --container-name=team-$SLURM_JOB_ID"
    $step:create {stub} sh -c 'echo kept >/usr/kept; rm /usr/bin/id'
    $step --container-mounts=.:/here sh -c 'echo live >/tmp/state; touch /here/up
        while [ ! -e /here/done ]; do sleep 0.1; done' &
    while [ ! -e up ]; do kill -0 $!; sleep 0.1; done
    $step:exec sh -c 'cat /usr/kept /tmp/state; touch /here/done'
    wait
    $step --container-save=$PWD/saved.sqsh true
    """
    done = fat.spawn("salloc", "-Q", "sh", "-ec", script).wait()
    assert done.stdout == "kept\nlive\n", done.stderr
    saved = fat.tmp_dir / "saved.sqsh"
    assert [artifacts.read(saved, name) for name in ("note", "usr/kept")] == ["one", "kept\n"]
    assert artifacts.read(saved, "usr/bin/id") is None


def test_sbatch_and_fatsqsh_srun_start_a_stub(fat, cluster, stub):
    fat.write("job.sh", "#!/bin/sh\ncat /note")
    assert fat.spawn("sbatch", "--wait", "--output=out", stub, "job.sh").wait().code == 0
    assert (fat.tmp_dir / "out").read_text() == "one"
    show = ["sh", "-c", f"echo $SKIP_INSTALL $(cat /note) {IS_MOUNTED}"]
    assert fat("srun", "--launcher=hook", "--", *show).stdout == "1 one mounted\n"


def test_a_stub_works_where_pyxis_mounts_and_where_fuse_is_closed(fat, cluster, stub):
    show = [stub, "cat", "/note"]
    with cluster.without_fuse("n2"):
        assert srun(fat, "-N2", *show).stdout == "oneone"
    if b"use_squashfuse" in PYXIS.read_bytes():
        with cluster.pyxis_options("use_squashfuse=1"):
            assert srun(fat, *show).stdout == "one"


@pytest.mark.parametrize("end", ["exit", "scancel", "SIGKILL"])
def test_nothing_stays_after_a_step(fat, cluster, stub, end):
    seconds = "0" if end == "exit" else "60"
    call = fat.spawn("srun", "-J", end, stub, "sh", "-c", f"echo ready; exec sleep {seconds}")
    call.wait_for("ready")
    if end != "exit":
        assert leftovers(cluster)
        number = ["--signal=KILL"] if end == "SIGKILL" else []
        cluster.run("scancel", *number, f"--name={end}")
    call.wait()
    wait_until(lambda: not leftovers(cluster))


def test_root_in_the_container_finds_its_users_part_of_an_open_cache(fat, cluster, hook):
    fat.cache.chmod(0o1777)
    stub = f"--container-image={fat.built('--launcher=hook').image}"
    job = srun(fat, stub, "--container-remap-root", "cat", "/note")
    assert job.stdout == "one", job.stderr
    assert not (fat.cache / "user-0").exists()


def test_a_stub_without_the_hook_says_so(fat, cluster):
    stub = fat.built("--launcher=hook").image
    done = srun(fat, f"--container-image={stub}", "true")
    assert done.code != 0
    assert "this-node-lacks-the-hook" in done.stderr


@NEEDS_IMPORTER
def test_the_sites_file_serves_the_importer_and_a_mistake_in_it_fails_no_job(
    fat, cluster, stub, push, installed
):
    show = [f"--container-image={push('site:1', 'one').replace('/', '#', 1)}", "sh", "-c"]
    show.append(f"echo $BASE {IS_MOUNTED}")
    file = installed.parent / "etc/fatsqsh.toml"
    file.parent.mkdir()
    with (
        cluster.pyxis_options(f"importer={installed}/fatsqsh-importer"),
        cluster.enroot_file("enroot.conf.d/http.conf", "ENROOT_ALLOW_HTTP yes\n"),
        ExitStack() as cleanup,
    ):
        cleanup.callback(shutil.rmtree, file.parent)
        file.write_text(f'cache-dir = "{fat.cache}"\nlauncher = "hook"\n')
        assert srun(fat, *show, FATSQSH_CACHE_DIR=None).stdout == "one mounted\n"
        assert len(fat("list").imports) == 1
        file.write_text("luancher = 1")
        assert srun(fat, *show, FATSQSH_CACHE_DIR=None).stdout == "one\n"
        assert srun(fat, stub, "cat", "/note").stdout == "one"


@NEEDS_IMPORTER
def test_the_importer_downloads_once(fat, cluster, hook, push, registry_on_cluster, installed):
    image = f"--container-image={push('plain:1', 'one').replace('/', '#', 1)}"
    show = [image, "sh", "-c", f"echo $BASE {IS_MOUNTED}"]
    fat.env |= {"FATSQSH_LAUNCHER": "hook"}
    with (
        cluster.pyxis_options(f"importer={installed}/fatsqsh-importer"),
        cluster.enroot_file("enroot.conf.d/http.conf", "ENROOT_ALLOW_HTTP yes\n"),
    ):
        both = srun(fat, "-N2", *show)
        assert both.stdout == "one mounted\n" * 2, both.stderr
        fetched = registry_on_cluster.blobs_fetched()
        assert srun(fat, *show).stdout == "one mounted\n"
        assert registry_on_cluster.blobs_fetched() == fetched
        uncached = srun(fat, *show, FATSQSH_CACHE_DIR="/proc/nowhere")
        assert uncached.stdout == "one\n", uncached.stderr
        findings = {row["check"]: row["detail"] for row in fat("doctor").findings}
    assert findings["hook"].endswith("00-fatsqsh.sh runs")
    assert findings["importer"].endswith("fatsqsh-importer runs")
