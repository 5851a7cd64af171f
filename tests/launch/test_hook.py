"""Stubs and the Enroot hook, run under bubblewrap as Enroot would run it."""

import os
import shutil

import pytest

from tests.support.artifacts import read, unpack
from tests.support.driver import QUICK, wait_until

RECIPE = QUICK + 'setup = ["rm -r /usr/lib/ssl; echo COLOUR=red >>/etc/environment"]'
# What Enroot does around its hooks. The stand-in for enroot-mount makes one mount of pass -1.
START = """
export ENROOT_ROOTFS=$PWD/root ENROOT_MOUNTS=$PWD/runtime/fstab
mkdir -p runtime && mount -t tmpfs tmpfs runtime && mount --bind root root
cp root/etc/fstab "$ENROOT_MOUNTS~"
enroot-mount
./hook || exit
grep stub "$ENROOT_MOUNTS~" && exit 9
[ -z "$WITH_PROC" ] || { mkdir -p root/proc; mount --rbind /proc root/proc; }
[ -z "$READ_ONLY" ] || { mount -o remount,bind,ro root; sleep 0.2; }
exec chroot root sh -c "$0"
"""


@pytest.fixture
def start(fat, sandbox):
    """A function that runs shell text in the unpacked stub of the request."""
    fat.recipe(RECIPE)
    fat.env["FATSQSH_LAUNCHER"] = "hook"
    unpack(fat.built().image, fat.tmp_dir / "root")
    fat.write("hook", fat("hook").stdout).chmod(0o755)
    fat.fake("enroot-mount", f"cd {fat.tmp_dir}/root && mkdir -p tmp && mount -t tmpfs tmpfs tmp")

    def start(script, **env):
        bwrap = [
            "bwrap",
            "--unshare-user",
            "--uid",
            "0",
            "--cap-add",
            "ALL",
            "--dev-bind",
            "/",
            "/",
        ]
        return fat.spawn(*bwrap, "sh", "-c", START, script, **env).wait()

    return start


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
def test_the_hook_gives_the_stack_and_keeps_writes_between_starts(fat, sandbox, start, way):
    if way == "unpacked":
        fat.fake("squashfuse", "exit 1")
        fat.fake("squashfuse_ll", "exit 1")
    first = start("cat /note; ls /usr/lib/ssl; echo kept >/usr/kept; rm /usr/bin/id; touch /tmp/x")
    assert first.stdout == "one", first
    assert start("cat /usr/kept; ls /usr/bin/id; ls /tmp").stdout == "kept\n"
    assert (fat.tmp_dir / "root/usr/bin").exists() == (way == "unpacked")
    wait_until(lambda: not servers(sandbox))


def test_a_container_that_is_to_be_saved_is_unpacked_with_its_changes(fat, start):
    start("echo kept >/usr/kept; rm /usr/bin/id; echo two >/note")
    assert start("true", PYXIS_CONTAINER_SAVE="/saved.sqsh").code == 0
    root = fat.tmp_dir / "root"
    assert [(root / name).read_text() for name in ("usr/kept", "note")] == ["kept\n", "two\n"]
    assert (root / "usr/bin/cat").exists()
    assert not (root / "usr/bin/id").exists()
    assert not (root / ".fatsqsh-stub").exists()


def test_nothing_of_the_hook_passes_for_a_running_container(start):
    """pyxis joins any process that it finds in a named container's mount namespace."""
    count = """python3 -c 'import glob, os
ours = os.stat("/proc/self/ns/mnt")
for process in glob.glob("/proc/[0-9]*"):
    if os.path.exists(process + "/ns/mnt") and os.stat(process + "/ns/mnt").st_ino == ours.st_ino:
        print(open(process + "/comm").read().strip())'"""
    done = start(f"exec {count}", WITH_PROC=1)
    assert done.stdout == "python3\n", done


def test_enroot_3_can_remove_the_container(fat, start):
    """It makes a directory writable and searchable, but not readable."""
    assert start("true").code == 0
    assert not [path for path in fat.tmp_dir.glob("root/**") if not path.stat().st_mode & 0o400]


def test_a_read_only_root_is_read_only_throughout(start):
    done = start("touch /usr/new /new; touch /tmp/new && ls /tmp", READ_ONLY=1)
    assert done.stdout == "new\n", done
    assert done.stderr.count("Read-only file system") == 2


def test_a_stub_marks_its_layers_and_fails_clearly_without_them(fat, start):
    fat.age(8)
    assert start("true").code == 0
    assert not [row for row in fat("prune").removed if row["kind"] in ("image", "deps")]
    shutil.rmtree(fat.cache / "deps")
    done = start("echo ran")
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
