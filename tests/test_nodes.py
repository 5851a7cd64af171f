"""Nodes and bases with quirks."""

import os
import shutil

import pytest

from fatsqsh.runtime import workdir
from tests.support.accounts import as_user
from tests.support.artifacts import changed_base, read

PACKAGES = "usr/local/lib/python3.11/dist-packages"


def test_a_work_directory_without_overlays_gives_a_plain_build(fat, sandbox):
    sandbox.mount("ramfs", fat.work)
    assert "xattrs" in fat.manifest(fat.built())["method-reason"]


@pytest.mark.parametrize("kind, chosen", [("xfs", True), ("nfs4", False), ("lustre", False)])
def test_a_local_work_directory_is_preferred(tmp_dir, monkeypatch, kind, chosen):
    def file_system(path):
        if path == str(tmp_dir):
            return kind, []
        return "ext4", []

    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_dir))
    monkeypatch.setattr(workdir, "file_system", file_system)
    assert (workdir.choose_parent(None) == tmp_dir) == chosen


def test_a_work_directory_that_is_noexec_is_passed_over(fat, sandbox):
    sandbox.mount("tmpfs", fat.work, "noexec")
    assert "noexec; choosing another" in fat.built().stderr


@pytest.mark.parametrize("home", [None, "/proc/none"])
def test_without_a_home_or_a_runtime_directory(fat, runtime, home):
    assert read(fat.built(HOME=home, XDG_RUNTIME_DIR="/run/user/none").image, "note") == "one"


def test_without_fuse_the_build_is_plain(fat, sandbox, runtime):
    sandbox.run("mount", "--bind", "/dev/null", "/dev/fuse")
    assert "cannot mount the overlay" in fat.manifest(fat.built())["method-reason"]
    assert fat("run", "--", "cat", "/note").stdout == "one"


def test_where_only_the_runtime_may_make_namespaces(fat, runtime, users):
    refuse_user_namespaces = """
        case "$*" in *--user*) echo "unshare: Permission denied" >&2; exit 1;; esac
        exec /usr/bin/unshare "$@"
    """
    fat.fake("unshare", refuse_user_namespaces)
    answer = fat.built(prefix=as_user("first"))
    assert fat.manifest(answer)["method"] == {"enroot": "graft", "bwrap": "plain"}[runtime]


def test_the_callers_home_and_job_stay_out_of_the_install(fat, app, runtime):
    fat.write(
        ".local/lib/python3.11/site-packages/left-1.0.dist-info/METADATA",
        "Name: left\nVersion: 1.0\n",
    )
    fat.recipe('[install]\npass-env = ["WANTED"]\nfinish = ["env > /seen"]')
    variables = {
        "SLURM_JOB_ID": 1,
        "PMIX_RANK": 1,
        "OMPI_X": 1,
        "UNWANTED": 1,
        "WANTED": 1,
        "SOURCE_DATE_EPOCH": 1,
    }
    image = fat.built(ENROOT_MOUNT_HOME="y", **variables).image
    assert read(image, f"{PACKAGES}/left/__init__.py")
    seen = {line.partition("=")[0] for line in read(image, "seen").splitlines()}
    assert seen & variables.keys() == {"WANTED"}
    # The caller's SOURCE_DATE_EPOCH must not have put the bytecode out of date.
    imports = fat("run", "--", "python3", "-v", "-c", "import left, json").stderr
    assert "left/__init__.py" in imports
    assert "is stale" not in imports


def test_a_base_that_asks_for_gpus_and_swallows_commands(fat, base, tmp_dir, runtime):
    script = "echo NVIDIA_VISIBLE_DEVICES=all >etc/environment; echo 'exit 0' >etc/rc"
    image = fat.built("--base", changed_base(base, tmp_dir / "gpu.sqsh", script)).image
    assert read(image, "note") == "one"
    assert read(image, "etc/rc") == "exit 0\n"
    assert read(image, "etc/environment") == "NVIDIA_VISIBLE_DEVICES=all\n"


def test_an_install_that_never_ran_is_never_published(fat, base, tmp_dir, runtime):
    script = """rm usr/bin/python3
        printf '#!/bin/sh\\nexit 0' >usr/bin/python3
        chmod +x usr/bin/python3"""
    fat.fallback("runtime", "--base", changed_base(base, tmp_dir / "mute.sqsh", script))


@pytest.mark.parametrize("file", ["etc/environment", "etc/profile"])
@pytest.mark.sampled
def test_packages_go_into_the_python_that_the_job_runs(fat, app, base, tmp_dir, runtime, file):
    venv = f"""mkdir -p opt/venv/bin; ln -s /usr/bin/python3 opt/venv/bin/python3; : >etc/profile
        printf 'home = /usr/bin\\ninclude-system-site-packages = true\\n' >opt/venv/pyvenv.cfg
        echo PATH=/opt/venv/bin:/usr/bin >{file}"""
    fat.env["FATSQSH_BASE"] = changed_base(base, tmp_dir / "venv.sqsh", venv)
    job = fat("run", "--strict", "--", "python3", "-c", "import app; print(app.__file__)")
    assert job.stdout.startswith("/opt/venv/")


@pytest.mark.skipif(os.geteuid(), reason="only root can make other users' files")
def test_a_base_with_files_of_other_users(fat, base, tmp_dir, runtime):
    script = "chown -R 5:6 etc/apt etc/issue etc/profile"
    owned = changed_base(base, tmp_dir / "owned.sqsh", script, "-comp", "lz4")
    fat.recipe('[install]\nfinish = ["echo more >> /etc/issue; rm -r /etc/apt"]')
    image = fat.built("--base", owned, "--method", "graft").image
    assert read(image, "etc/issue").endswith("more\n")
    assert " 5/6 " in fat.spawn("unsquashfs", "-lln", image, "etc/profile").wait().stdout


def test_mksquashfs_is_capped_by_the_allocation(fat):
    real = shutil.which("mksquashfs")
    fat.fake("mksquashfs", f'echo "$@" >>{fat.tmp_dir}/arguments; exec {real} "$@"')
    fat.built(SLURM_CPUS_ON_NODE=1)
    assert "-processors 1 -mem 64M" in (fat.tmp_dir / "arguments").read_text()
