"""Jobs and builds on a node that has a node cache."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.accounts import USERS, as_user
from tests.support.damage import flip_a_byte
from tests.support.driver import BUILDS_ON_NODE, FALLBACK, QUICK, wait_until
from tests.support.node_cache import (
    UNPACKS_FOR_ITSELF,
    break_fuse,
    trees,
    unfinished,
    wait_for_unpackers,
)

RECIPE = QUICK + 'setup = ["rm -r /usr/lib/ssl"]'
LOOK = ["--", "sh", "-c", "cat /note; test ! -e /usr/lib/ssl && python3 -c 'import json'"]
# A shell's test for the unpacker's priority. Under SCHED_IDLE it would stall a job's FUSE.
IS_BEHIND_THE_JOB = '[ "$(nice)" = 19 ] && chrt -p $$ | grep -q SCHED_OTHER'
WAIT = "echo running; until [ -e ~/go ]; do sleep 0.05; done; python3 -c 'import json; print(1)'"


@pytest.fixture(autouse=True)
def layered(fat, node_cache):
    fat.recipe(RECIPE)
    fat.env["FATSQSH_LAYERED"] = "1"


def build_elsewhere(fat, **options):
    return fat.built("--node-cache-size=0", **options)


def run(fat, *options, note="one", **more):
    job = fat("run", "--strict", *options, *LOOK, **more)
    assert (job.code, job.stdout) == (0, note), job
    assert UNPACKS_FOR_ITSELF not in job.stderr
    return job


def test_the_first_job_warms_the_node_and_a_new_commit_needs_no_fuse(fat, node_cache, runtime):
    build_elsewhere(fat)
    assert not node_cache.exists()
    run(fat)
    wait_for_unpackers(node_cache)
    assert len(trees(node_cache)) == 3
    break_fuse(fat)
    fat.tarball({"App/note": "two"})
    assert fat.manifest(fat.built("--no-layered"))["method"] == "graft"
    fat.tarball({"App/note": "three"})
    run(fat, note="three")


def test_a_warm_node_reads_only_the_stamps_and_the_commits_layer(fat, node_cache):
    run(fat, "--unpack")
    fat.tarball({"App/note": "two"})
    *lower, commit = build_elsewhere(fat).layers
    trace = fat.tmp_dir / "trace"
    strace = ["strace", "-ff", "-y", "-s0", "-o", trace, "-e", "read,pread64,preadv,preadv2"]
    run(fat, note="two", prefix=strace)
    calls = "".join(path.read_text() for path in fat.tmp_dir.glob("trace.*"))

    def bytes_read(image):
        return sum(map(int, re.findall(rf"<{re.escape(image)}>.* = (\d+)", calls)))

    assert bytes_read(commit) >= os.path.getsize(commit)
    for image in lower:
        assert 0 < bytes_read(image) < 32_768


def test_sixteen_jobs_on_a_cold_node_unpack_each_image_once(fat, node_cache):
    build_elsewhere(fat)
    fat.fake("unsquashfs", f'echo >>{fat.tmp_dir}/unpacked; exec /usr/bin/unsquashfs "$@"')
    for job in [fat.start("run", "--strict", "--runtime=bwrap", *LOOK) for _ in range(16)]:
        assert (job.wait().code, job.stdout) == (0, "one"), job
    wait_for_unpackers(node_cache)
    assert (len(trees(node_cache)), unfinished(node_cache)) == (3, [])
    assert (fat.tmp_dir / "unpacked").read_text() == "\n" * 3


def test_a_job_does_not_wait_for_the_unpacker(fat, node_cache):
    build_elsewhere(fat)
    gate = fat.write("gate", "")
    wait = f"{IS_BEHIND_THE_JOB} && while [ -e {gate} ]; do sleep 0.05; done"
    fat.fake("unsquashfs", f'{wait}; exec /usr/bin/unsquashfs "$@"')
    try:
        run(fat)
        wait_until(lambda: list(node_cache.glob("*/*/image.sqsh")))
        run(fat)
        assert len(trees(node_cache)) == 2
    finally:
        gate.unlink()
    wait_for_unpackers(node_cache)
    assert len(trees(node_cache)) == 3


def test_a_job_that_wants_its_trees_first_takes_over_from_the_unpacker(fat, node_cache):
    build_elsewhere(fat)
    starve = f"{IS_BEHIND_THE_JOB} && sleep 600"
    fat.fake("unsquashfs", f'{starve}; exec /usr/bin/unsquashfs "$@"')
    run(fat)
    wait_until(lambda: list(node_cache.glob("*/*/image.sqsh")))
    run(fat, "--unpack")
    assert (len(trees(node_cache)), unfinished(node_cache)) == (3, [])


@pytest.mark.parametrize("size", ["1G", "0"])
def test_all_that_an_overlay_leaves_in_a_layer_is_unpacked(fat, node_cache, size):
    """It puts xattrs on files that may be read-only, and links its whiteouts to one another."""
    steps = "chmod 444 /etc/profile; rm -r /usr/lib/ssl; mkdir -m 555 /usr/lib/ssl"
    steps += "; rm /usr/bin/cp /usr/bin/chmod /etc/debian_version"
    fat.recipe(QUICK + f'setup = ["{steps}"]')
    look = ["--", "sh", "-c", "ls /usr/lib/ssl /usr/bin/cp | cat; ls -l /etc/profile"]
    job = fat("run", "--strict", "--unpack", f"--node-cache-size={size}", *look)
    assert job.stdout.startswith("/usr/lib/ssl:\n-r--r--r--"), job
    assert len(trees(node_cache)) == (0 if size == "0" else 3)


def test_a_file_removed_from_a_tree_is_not_missed_by_the_job(fat, node_cache):
    run(fat, "--unpack")
    next(trees(node_cache)[-1].glob("files/usr/lib/python3*/json/decoder.py")).unlink()
    run(fat)
    wait_for_unpackers(node_cache)
    break_fuse(fat)
    run(fat)


def test_trees_stay_under_a_job_whose_launcher_was_killed(fat, node_cache, sandbox):
    run(fat, "--unpack")
    drop = 'for word; do shift; [ "$word" = --die-with-parent ] || set -- "$@" "$word"; done'
    fat.fake("bwrap", f'{drop}; exec /usr/bin/bwrap "$@"')  # as Enroot's containers live on
    job = fat.start("run", "--runtime=bwrap", "--", "sh", "-c", WAIT).wait_for("running")
    job.signal(signal.SIGKILL)
    job.wait()
    prune = ["prune", "--older-than=0", "--force", f"--cache-dir={fat.tmp_dir}/none"]
    fat(*prune, FATSQSH_WORK_DIR=None)
    assert len(trees(node_cache)) == 3
    fat.write("go", "")
    wait_until(lambda: job.stdout == "running\n1\n")
    sandbox.wait_until_empty()
    assert fat("prune", "--older-than=0").freed_on_node == 0
    planned = fat(*prune, "--dry-run").freed_on_node
    assert fat(*prune).freed_on_node == planned > 0
    assert trees(node_cache) == []


def test_eviction_spares_a_running_job_and_the_next_job_mounts(fat, node_cache, base, sandbox):
    fat.env["FATSQSH_NODE_CACHE_SIZE"] = "180M"  # for one base, and the copy that it is made from
    run(fat, "--unpack")
    held = trees(node_cache)
    assert len(held) == 3
    job = fat.start("run", "--", "sh", "-c", WAIT).wait_for("running")
    fat.env["FATSQSH_BASE"] = fat.write("other.sqsh", base.read_bytes())
    run(fat)
    wait_for_unpackers(node_cache)
    assert "node-cache-size leaves" in run(fat).stderr
    assert "an image was not kept" in fat.text("doctor").stdout
    assert set(held) < set(trees(node_cache))
    fat.write("go", "")
    assert job.wait().stdout == "running\n1\n"
    sandbox.wait_until_empty()
    assert "does not keep" not in run(fat, "--unpack").stderr
    assert held[-1] not in trees(node_cache)


@pytest.mark.parametrize("limit", ["size=60M", "nr_inodes=500", "size=16k"])
def test_a_small_or_full_disk_keeps_its_room_and_fails_no_job(fat, node_cache, sandbox, limit):
    sandbox.mount("tmpfs", node_cache, limit)
    fat.env["FATSQSH_NODE_CACHE_SIZE"] = "1G"
    build_elsewhere(fat)
    run(fat)
    sandbox.wait_until_empty()
    assert "must stay free" in run(fat).stderr
    assert unfinished(sandbox.view(node_cache)) == []


@pytest.mark.parametrize(
    "kind, options, said",
    [
        ("tmpfs", "ro", "Read-only"),
        ("tmpfs", "noexec", "noexec"),
        ("tmpfs", "mode=777", "sticky"),
        ("ramfs", "rw", "xattr|must stay free"),
    ],
)
def test_a_directory_that_cannot_serve_is_passed_over(
    fat, node_cache, sandbox, kind, options, said
):
    sandbox.mount(kind, node_cache, options)
    fat.env["FATSQSH_NODE_CACHE_SIZE"] = "1G"
    run(fat)
    sandbox.wait_until_empty()
    assert re.search(said, run(fat).stderr)


def test_an_overlay_that_refuses_the_trees_gets_the_images(fat, node_cache):
    run(fat, "--unpack")
    fat.env["FATSQSH_RUNTIME"] = "bwrap"
    fat.fake(
        "unshare", 'case "$*" in */tree-*) echo refused; exit 1;; esac; exec /usr/bin/unshare "$@"'
    )
    assert "not using the node cache: cannot mount the overlay: refused" in run(fat).stderr


def test_a_damaged_layer_gets_no_tree_and_is_built_again(fat, node_cache):
    large = 'python3 -c \'import os; open(\\"/large\\", \\"wb\\").write(os.urandom(17 << 20))\''
    fat.recipe(QUICK + f'setup = ["rm -r /usr/lib/ssl; {large}"]')
    layer = Path(build_elsewhere(fat).layers[1])
    flip_a_byte(layer)
    job = fat("run", "--unpack", *LOOK)
    assert (job.code, job.stdout) == (0, "one")
    assert "is damaged" in job.stderr
    assert not layer.exists()


def test_a_fallbacks_own_layers_go_with_its_job(fat, node_cache):
    job = fat(*FALLBACK, "cat", "/note")
    assert (job.stdout, BUILDS_ON_NODE in job.stderr) == ("one", True)
    wait_for_unpackers(node_cache)
    (base,) = trees(node_cache)
    assert (base / "files/usr/lib/ssl").exists()


def test_a_job_cannot_change_a_tree(fat, node_cache):
    run(fat, "--unpack")
    script = "echo changed >/note; rm -r /usr/lib/python3*/json; cat /note"
    assert fat("run", "--container-writable", "--", "sh", "-ec", script).stdout == "changed\n"
    break_fuse(fat)
    run(fat)
    rename = ["python3", "-c", "import os; os.rename('/opt/src', '/moved')"]
    assert fat("run", "--unpack", "--container-writable", "--", *rename).code == 0


def test_each_user_has_trees_that_no_other_can_read(fat, node_cache, users, runtime):
    node_cache.mkdir()
    node_cache.chmod(0o3777)  # its group is not the users'
    for name in USERS:
        run(fat, "--unpack", prefix=as_user(name, umask="077"))
    assert sorted(tree.stat().st_uid for tree in trees(node_cache)) == sorted([*USERS.values()] * 3)
    break_fuse(fat)
    for name in USERS:
        write = ["--container-writable", "--", "sh", "-c", "echo >>/etc/profile && echo >>/note"]
        job = fat("run", *write, prefix=as_user(name))
        assert (job.code, job.stderr) == (0, "")
    for tree in trees(node_cache):
        other = "first" if tree.stat().st_uid == USERS["second"] else "second"
        assert fat.spawn("ls", tree, prefix=as_user(other)).wait().code != 0
    wait_until(lambda: fat("prune", "--older-than=0", "--force") and trees(node_cache) == [])


def test_the_size_bounds_all_users_together_and_none_trusts_another(fat, node_cache, users):
    node_cache.mkdir()
    node_cache.chmod(0o1777)
    fat.env["FATSQSH_NODE_CACHE_SIZE"] = "180M"
    run(fat, "--unpack", prefix=as_user("first"))
    assert len(trees(node_cache)) == 3
    assert "node-cache-size leaves" in run(fat, "--unpack", prefix=as_user("second")).stderr
    os.chown(node_cache / f"user-{USERS['second']}", USERS["first"], -1)
    assert "belongs to another user" in run(fat, prefix=as_user("second")).stderr


def test_doctor_suggests_a_directory_and_warns_of_one_in_memory(fat, node_cache, sandbox):
    def finding(**env):
        return next(one for one in fat("doctor", **env).findings if one["check"] == "node cache")

    assert "node-cache = " in finding(FATSQSH_NODE_CACHE=None)["fix"]
    sandbox.mount("tmpfs", node_cache)
    assert (finding()["state"], "memory" in finding()["detail"]) == ("warning", True)
    sandbox.run("sh", "-c", f"squashfuse {fat.env['FATSQSH_BASE']} {node_cache} >/dev/null")
    assert "which nodes share" in finding()["detail"]
