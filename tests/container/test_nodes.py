"""Nodes and bases with quirks."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from fatsqsh.container import workdir
from fatsqsh.container.bwrap import Bwrap
from fatsqsh.container.roots import overlay
from fatsqsh.container.runtime import probe_namespaces
from fatsqsh.core import files
from tests.support.accounts import as_user
from tests.support.artifacts import changed_base, pack, read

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
    monkeypatch.setattr(files, "file_system", file_system)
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
    assert read(image, "etc/environment").count("NVIDIA_VISIBLE_DEVICES=") == 1


def test_an_install_that_never_ran_is_never_published(fat, base, tmp_dir, runtime):
    script = """rm usr/bin/python3
        printf '#!/bin/sh\\nexit 0' >usr/bin/python3
        chmod +x usr/bin/python3"""
    fat.fallback("base", "--base", changed_base(base, tmp_dir / "mute.sqsh", script))


@pytest.mark.parametrize("file", ["etc/environment", "etc/profile"])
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


ASCII_ONLY = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_a_recipes_text_does_not_depend_on_the_locale(fat):
    fat.tarball({"café": "crème"})
    fat.recipe("""[install]
        env = { WORD = "thé" }
        [[step]]
        run = ["echo $WORD $(cat café) >/made"]
        inputs = ["café"]
        [job-env]
        NOTE = "café" """)
    for cache in ("--strict", "--cache-dir=/proc/none"):
        job = fat("run", cache, "--", "sh", "-c", "echo $NOTE $(cat /made)", **ASCII_ONLY)
        assert job.stdout == "café thé crème\n", job
    api = "import fatsqsh, os; os.environ.update(fatsqsh.lookup().env)"
    assert fat.spawn(sys.executable, "-c", api, **ASCII_ONLY).wait().code == 0


def test_a_tasks_seccomp_filter_leaves_speculation_alone(fat):
    fat.built()
    trace = ["strace", "-o", "calls", "-e", "seccomp"]
    assert fat.text("enter", "--", "true", prefix=trace).code == 0
    assert "SECCOMP_FILTER_FLAG_SPEC_ALLOW" in (fat.tmp_dir / "calls").read_text()


def test_a_root_that_mounts_but_cannot_copy_up_is_unpacked(fat):
    fat.built()
    fat.fail_while_mounting("utimensat:error=EROFS")
    job = fat.text(
        "enter", "--container-writable", "--", "sh", "-c", "echo mine >/etc/new; cat /etc/new"
    )
    assert job.stdout == "mine\n", job
    assert "unpacking the image" in job.stderr


def test_a_tall_stack_is_mounted(fat, tmp_dir, monkeypatch):
    """From 2.39 on, util-linux passes at most 256 bytes of `lowerdir`, so it is not used."""
    fat.fake("mount", "exit 1")
    monkeypatch.setenv("PATH", fat.env["PATH"])
    images = []
    for number in range(40):
        directory = fat.write(f"layer-{number}/{number}", "").parent
        images.append(pack(directory, tmp_dir / f"{number}.sqsh", "-all-root"))
    with overlay(images, tmp_dir, probe_namespaces(Bwrap())) as root:
        assert len(fat.spawn(*root.enter, "ls", root.path).wait().stdout.split()) == 40


def enroot_can_unshare():
    program = shutil.which("enroot")
    return program and "ENROOT_UNSHARE_UTS" in Path(program).read_text()


@pytest.mark.skipif(not enroot_can_unshare(), reason="no Enroot with ENROOT_UNSHARE_* is installed")
@pytest.mark.skipif(not os.path.exists("/dev/log"), reason="Enroot's hook for them needs /dev/log")
def test_namespaces_that_a_site_has_enroot_make(fat):
    kinds = ("net", "ipc", "uts")
    fat.env |= {f"ENROOT_UNSHARE_{kind.upper()}": "y" for kind in kinds}
    fat.built(ENROOT_UNSHARE_PID="y")
    paths = [f"/proc/self/ns/{kind}" for kind in kinds]
    job = fat.text("enter", "--", "python3", "-c", f"import os; print(*map(os.readlink, {paths}))")
    assert len(set(job.stdout.split()) - set(map(os.readlink, paths))) == 3, job
    refused = fat.text("enter", "--", "true", ENROOT_UNSHARE_PID="y")
    assert refused.code == 2
    assert "ENROOT_UNSHARE_PID" in refused.stderr
