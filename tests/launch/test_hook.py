"""Stubs and the Enroot hook, run under bubblewrap as Enroot would run it."""

import os
import shutil

import pytest

from tests.support.artifacts import read, unpack
from tests.support.driver import QUICK, wait_until
from tests.support.node_cache import UNPACKS_FOR_ITSELF, break_fuse, trees

RECIPE = QUICK + 'setup = ["rm -r /usr/lib/ssl; echo COLOUR=red >>/etc/environment"]'
UNNAMED = "pyxis_7.0"
# What Enroot does around its hooks. The stand-in for enroot-mount makes one mount of pass -1.
START = """
export ENROOT_ROOTFS=$PWD/$ROOT ENROOT_MOUNTS=$PWD/runtime/fstab ENROOT_PID=$$
mount -t tmpfs tmpfs runtime
[ -d $ROOT ] || cp -r stub $ROOT
mount --bind $ROOT $ROOT
(
    flock -w 30 9
    cp $ROOT/etc/fstab "$ENROOT_MOUNTS~" || true >"$ENROOT_MOUNTS~"
    enroot-mount
    ./hook || exit
    ! grep stub "$ENROOT_MOUNTS~"
) 9>$ROOT/.lock || exit
[ -z "$READ_ONLY" ] || mount -o remount,bind,ro $ROOT
exec chroot $ROOT sh -c "$0"
"""
BWRAP = ["bwrap", "--unshare-user", "--uid", "0", "--cap-add", "ALL", "--dev-bind", "/", "/"]


@pytest.fixture
def begin(fat, sandbox):
    """A function that starts shell text in a container of the request's stub."""
    fat.recipe(RECIPE)
    fat.env |= {"FATSQSH_LAUNCHER": "hook", "ROOT": UNNAMED}
    unpack(fat.built().image, fat.tmp_dir / "stub")
    (fat.tmp_dir / "runtime").mkdir()
    fat.write("hook", fat("hook").stdout).chmod(0o755)
    early_mount = "mkdir -p tmp && mount -t tmpfs tmpfs tmp"
    fat.fake("enroot-mount", f'cd "${{2-$ENROOT_ROOTFS}}" && {early_mount}')

    def begin(script, **env):
        return fat.spawn(*BWRAP, "sh", "-c", START, script, SLURM_JOB_ID=7, **env)

    return begin


@pytest.fixture
def start(begin):
    return lambda script, **env: begin(script, **env).wait()


def servers(sandbox):
    return [
        line
        for line in sandbox.run("ps", "-eo", "args").splitlines()
        if "squashfuse" in line or ".hook" in line
    ]


@pytest.mark.parametrize("kind", ["--layered", "a fat image"])
def test_a_stub_is_small_and_carries_the_stacks_variables(fat, kind):
    fat.recipe(RECIPE)
    if kind != "--layered":
        fat.built()
    answer = fat("build", "--launcher=hook")
    assert answer.skip_install is True
    assert os.path.getsize(answer.image) <= 8192
    assert "COLOUR=red" in read(answer.image, "etc/environment")
    assert fat("lookup", "--launcher=hook", "--key", answer.key).image == answer.image
    fat.age(8)
    fat("prune")
    assert fat.files() == []


@pytest.mark.parametrize("way", ["mounted", "unpacked"])
def test_the_hook_gives_the_stack_and_leaves_no_process(fat, sandbox, start, way):
    if way == "unpacked":
        fat.fake("squashfuse", "exit 1")
        fat.fake("squashfuse_ll", "exit 1")
    done = start(
        "cat /note; ls /usr/lib/ssl; mkdir /new; ln /usr/bin/id /new; rm -r /root && ls /new"
    )
    assert done.stdout == "oneid\n", done
    assert (fat.tmp_dir / UNNAMED / "usr/bin").exists() == (way == "unpacked")
    wait_until(lambda: not servers(sandbox))


def test_a_job_runs_on_without_any_python_and_in_a_mount_namespace_of_its_own(fat, sandbox, begin):
    job = begin("""python3 -c 'import ctypes, os, time
assert ctypes.CDLL(None).unshare(0x20000) == 0
os.execvp("sh", ["sh", "-c", "echo ready; while [ ! -e /go ]; do sleep 0.1; done; cat /note"])'""")
    job.wait_for("ready")
    for line in sandbox.run("ps", "-eo", "comm,pid").splitlines():
        if line.startswith("python"):
            sandbox.run("sh", "-c", f"kill -KILL {line.split()[1]}")
    (shell,) = [
        line
        for line in sandbox.run("ps", "-eo", "pid,args").splitlines()
        if line.split()[1:4] == ["sh", "-c", "echo"]
    ]
    sandbox.run("touch", f"/proc/{shell.split()[0]}/root/go")
    assert job.wait().stdout == "ready\none", job
    wait_until(lambda: not servers(sandbox))


def test_steps_that_start_a_named_container_at_once_share_one_ordinary_root(fat, begin):
    root = fat.tmp_dir / "pyxis_25.06"
    shutil.copytree(fat.tmp_dir / "stub", root)
    gate = fat.write("gate", "")
    wait = f"while [ -e {gate} ]; do sleep 0.05; done"
    fat.fake("unsquashfs", f'{wait}; exec {shutil.which("unsquashfs")} "$@"')
    steps = [begin(f"cat /note >/usr/{number}", ROOT=root.name) for number in "12"]
    for step in steps:  # the second gets Enroot's lock while the first is still unpacking
        step.wait_for("unpacking the image")
    gate.unlink()
    assert [step.wait().code for step in steps] == [0, 0], steps
    assert [(root / "usr" / number).read_text() for number in "12"] == ["one", "one"]
    assert "COLOUR=red" in (root / "etc/environment").read_text()
    assert not (root / ".fatsqsh-stub").exists()


def test_a_stub_that_has_run_is_unpacked_with_its_changes(fat, start):
    start("echo kept >/usr/kept; rm /usr/bin/id; echo two >/note")
    assert start("true").code == 0
    root = fat.tmp_dir / UNNAMED
    assert [(root / name).read_text() for name in ("usr/kept", "note")] == ["kept\n", "two\n"]
    assert (root / "usr/bin/cat").exists()
    assert not (root / "usr/bin/id").exists()
    assert not (root / ".fatsqsh-stub").exists()


def test_a_container_that_is_to_be_saved_is_unpacked(fat, start):
    assert start("true", PYXIS_CONTAINER_SAVE="/saved.sqsh").code == 0
    assert (fat.tmp_dir / UNNAMED / "note").read_text() == "one"


def test_writes_and_an_unpacked_tree_stay_off_enroots_tmpfs(fat, begin):
    """That is where Enroot mounts a stub, under pyxis's use_squashfuse=1."""
    script = "cat /note >/copy; echo ready; exec sleep 600"
    for unpack_it in "01":
        begin(script, ROOT="runtime/overlay", FATSQSH_UNPACK=unpack_it).wait_for("ready")
    assert sorted(path.parent.name for path in fat.work.glob("*/*/*/copy")) == ["root", "upper"]


def test_enroot_3_can_remove_the_container(fat, start):
    """It makes a directory writable and searchable, but not readable, so that must be empty."""
    assert start("true").code == 0
    directories = (fat.tmp_dir / UNNAMED).glob("**")
    closed = [path for path in directories if not path.stat().st_mode & 0o400]
    assert [("FATSQSH_UNPACK=1" in path.name, os.listdir(path)) for path in closed] == [(True, [])]


def test_a_read_only_root_is_read_only_throughout(start):
    done = start("touch /usr/new /new; touch /tmp/new && ls /tmp", READ_ONLY=1)
    assert done.stdout == "new\n", done
    assert done.stderr.count("Read-only file system") == 2


def test_a_stub_marks_its_layers_and_fails_clearly_without_them(fat, start):
    fat.age(8)
    assert start("true").code == 0
    assert not [row for row in fat("prune").removed if row["kind"] in ("image", "deps")]
    shutil.rmtree(fat.cache / "deps")
    done = start("echo ran", ROOT="pyxis_7.1")
    assert (done.code, done.stdout) == (1, "")
    assert "has lost a layer" in done.stderr


def test_the_hook_does_nothing_to_another_image(fat):
    hook = fat.write("hook", fat("hook").stdout)
    done = fat.spawn("sh", "-x", hook, ENROOT_ROOTFS=fat.tmp_dir).wait()
    assert done.code == 0
    assert "exec" not in done.stderr


def test_doctor_says_where_a_hook_that_runs_too_late_belongs(fat):
    fat.write("site/hooks.d/10-first.sh", "").chmod(0o755)
    fat.write("own/hooks.d/00-fatsqsh.sh", fat("hook").stdout).chmod(0o755)
    site, own = fat.tmp_dir / "site", fat.tmp_dir / "own"
    findings = fat("doctor", ENROOT_SYSCONF_PATH=site, ENROOT_CONFIG_PATH=own).findings
    (hook,) = [finding for finding in findings if finding["check"] == "hook"]
    assert f"move ours to {site}/hooks.d" in hook["fix"]


def test_a_warm_node_needs_no_fuse_and_its_trees_outlast_our_python(
    fat, begin, sandbox, node_cache
):
    assert begin("cat /note").wait().stdout == "one"
    sandbox.wait_until_empty()
    break_fuse(fat)
    script = "echo running; until [ -e /tmp/go ]; do sleep 0.05; done; cat /note; ls /usr/lib/ssl"
    job = begin(script, ROOT="pyxis_7.1").wait_for("running")
    prune = ["prune", "--older-than=0", "--force", f"--cache-dir={fat.tmp_dir}/none"]
    fat(*prune)
    assert (servers(sandbox), len(trees(node_cache))) == ([], 3)
    sandbox.run("sh", "-c", 'touch "/proc/$(pgrep -f "^sh -c echo running")/root/tmp/go"')
    assert job.wait().stdout == "running\none"
    assert "No such file" in job.stderr
    assert UNPACKS_FOR_ITSELF not in job.stderr
    sandbox.wait_until_empty()
    fat(*prune)
    assert trees(node_cache) == []
