"""A tree is whole or is not used, and an overlay shows the same of it as of the mounted image."""

import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fatsqsh.container import mksquashfs
from fatsqsh.container.bwrap import Bwrap
from fatsqsh.container.runtime import probe_namespaces
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree
from fatsqsh.core.units import MIB, DiskShare
from fatsqsh.node import items
from fatsqsh.node.directory import NodeCache, NoRoom
from fatsqsh.node.trees import Packed, hold_tree, make_tree
from tests.support import random_layers
from tests.support.artifacts import pack
from tests.support.node_cache import trees, unfinished
from tests.support.random_layers import create_node, drop_idle_whiteouts, merged, seen_on_an_overlay
from tests.support.trees import snapshot, with_links

# Makes a tree, and dies before the Nth operation on a file, a lock or a program.
KILLED_AT = """
import os, sys
from pathlib import Path
import filelock, lzallright
from fatsqsh.core.units import DiskShare
from fatsqsh.node.directory import NodeCache
from fatsqsh.node.trees import Packed, make_tree

def strike(event, arguments):
    global left
    is_ours = event == "fcntl.flock" or top in str(arguments)
    if is_ours and event.startswith(("open", "os.", "fcntl.", "subprocess.")):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), 9)

for line in sys.stdin:
    top, image, left = line.split()
    left = int(left)
    if not os.fork():
        sys.addaudithook(strike)
        make_tree(NodeCache(top, DiskShare(percent=20)), Packed.at(Path(image)))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def node_in(directory, size=100 * MIB):
    return NodeCache(str(directory / "node"), DiskShare(size))


def image_of(directory, name, size=1000):
    (directory / name / "lib").mkdir(parents=True)
    (directory / name / "lib/file").write_bytes(random.Random(name).randbytes(size))
    os.mknod(directory / name / "lib/whiteout", 0o20000)
    return Packed.at(pack(directory / name, directory / f"{name}.sqsh", "-all-root"))


def has_tree(node, image):
    with ExitStack() as locks:
        return hold_tree(node, image, locks) is not None


@pytest.mark.parametrize("examples", [8, pytest.param(100, marks=pytest.mark.stress)])
def test_a_job_sees_the_same_in_trees_as_in_mounted_images(examples):
    namespaces = probe_namespaces(Bwrap())

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(random_layers.trees, st.booleans()), min_size=2, max_size=3))
    def check(layers):
        tmp_dir = Path(tempfile.mkdtemp())
        with ExitStack() as locks:
            locks.callback(remove_tree, tmp_dir)
            node = node_in(tmp_dir)
            images, all_trees, mixed, below = [], [], [], {}
            for number, (layer, is_mounted) in enumerate(layers):
                path = tmp_dir / str(number)
                create_node(os.fsencode(path), layer, [])
                drop_idle_whiteouts(path, below)
                below = merged(below, snapshot(path))
                images.append(pack(path, tmp_dir / f"{number}.sqsh", "-all-root", "-mem", "64M"))
                make_tree(node, Packed.at(images[-1]))
                all_trees.append(hold_tree(node, Packed.at(images[-1]), locks).root)
                mixed.append(images[-1] if is_mounted else all_trees[-1])
            expected = seen_on_an_overlay(images, tmp_dir, namespaces)
            assert seen_on_an_overlay(all_trees, tmp_dir, namespaces) == expected
            assert seen_on_an_overlay(mixed, tmp_dir, namespaces) == expected

    check()


def test_a_kill_at_any_stage_leaves_no_partial_tree_and_the_next_try_cleans_up(tmp_dir, sandbox):
    image = image_of(tmp_dir, "layer")
    expected = with_links(snapshot(tmp_dir / "layer"))
    del expected[b"lib/whiteout"]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*sandbox.enter, sys.executable, "-c", KILLED_AT], **streams) as killer:
        for stage in count(1):
            print(tmp_dir / "node", image.path, stage, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            node = node_in(tmp_dir)
            if not has_tree(node, image):
                assert status == -9
                make_tree(node, image)
            (tree,) = trees(node.top)
            found = with_links(snapshot(tree / "files"))
            assert found.pop(b"lib/whiteout")
            assert found == expected
            assert unfinished(node.top) == []
            remove_tree(node.top)
            if status == 0:
                break
    assert stage > 25


@pytest.mark.parametrize("victim", ["files/lib/file", "files/lib", "files", "tables.sqsh"])
def test_a_tree_that_has_lost_a_file_is_made_again(tmp_dir, victim):
    node, image = node_in(tmp_dir), image_of(tmp_dir, "layer")
    make_tree(node, image)
    subprocess.run(["rm", "-r", trees(node.top)[0] / victim], check=True)
    assert not has_tree(node, image)
    make_tree(node, image)
    assert has_tree(node, image)
    assert unfinished(node.top) == []


def test_a_damaged_tree_stays_for_the_job_that_runs_on_it(tmp_dir):
    node, image = node_in(tmp_dir), image_of(tmp_dir, "layer")
    make_tree(node, image)
    with ExitStack() as job:
        old = hold_tree(node, image, job).root
        (old / "lib/whiteout").unlink()
        assert not has_tree(node, image)
        make_tree(node, image)
        assert hold_tree(node, image, job).root != old
        assert (old / "lib/file").exists()


def test_a_file_that_a_cleaner_takes_during_the_unpacking_is_missed(tmp_dir, monkeypatch):
    def unpack_and_clean(image, directory, before, unpack=mksquashfs.unpack):
        unpack(image, directory, before)
        (directory / "lib/file").unlink()

    monkeypatch.setattr(mksquashfs, "unpack", unpack_and_clean)
    node = node_in(tmp_dir)
    with pytest.raises(Failure, match="file was not unpacked"):
        make_tree(node, image_of(tmp_dir, "layer"))
    assert node.size() == 0


def test_only_a_tree_that_was_synced_outlasts_a_reboot(tmp_dir, monkeypatch):
    node = node_in(tmp_dir)
    small, large = image_of(tmp_dir, "small"), image_of(tmp_dir, "large", 17 * MIB)
    for image in (small, large):
        make_tree(node, image)
    monkeypatch.setattr(items, "boot_id", lambda: "another")
    assert (has_tree(node, small), has_tree(node, large)) == (False, True)


def test_an_image_that_is_replaced_in_place_has_another_tree(tmp_dir):
    node, image = node_in(tmp_dir), image_of(tmp_dir, "first")
    make_tree(node, image)
    times = image.path.stat()
    image.path.write_bytes(image_of(tmp_dir, "other").path.read_bytes())
    os.utime(image.path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not has_tree(node, Packed.at(image.path))


def test_the_least_recently_used_tree_that_no_job_holds_is_evicted(tmp_dir):
    node = node_in(tmp_dir, size=int(4.8 * MIB))
    held, idle, recent, new = images = [image_of(tmp_dir, name, MIB) for name in "abcd"]
    with ExitStack() as job:
        for age, image in enumerate(images[:3]):
            make_tree(node, image)
            if image is held:
                hold_tree(node, held, job)
            os.utime(node.items(image.name)[0].path, (age, age))
        make_tree(node, new)
        assert [has_tree(node, one) for one in (held, idle, recent, new)] == [1, 0, 1, 1]
        with pytest.raises(NoRoom, match="node-cache-size"):
            make_tree(node, image_of(tmp_dir, "large", 2 * MIB))
        assert len(trees(node.top)) == 3  # evicting the others would have been in vain
