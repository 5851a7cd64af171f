"""A commit that is stored as a difference shows the same tree as one that is stored whole."""

import os
import random
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fatsqsh.bake.tree_difference import CannotDiffer, list_files, write_difference
from fatsqsh.container.bwrap import Bwrap
from fatsqsh.container.runtime import probe_namespaces
from fatsqsh.core.files import remove_tree
from fatsqsh.squashfs.reader import has_path_in
from tests.support.artifacts import pack
from tests.support.random_layers import (
    OPAQUE,
    create_node,
    drop_idle_whiteouts,
    graft_images,
    seen_on_an_overlay,
    trees,
)
from tests.support.trees import snapshot

EXAMPLES = 100


def changed(node, chance, others):
    """A later commit's node: its files stay, go, change only their mode, or become any other."""
    kind, value, facts = node
    if kind not in ("directory", "opaque"):
        return (kind, value, facts | {"mode": chance.choice([facts["mode"]] * 4 + [0o711])})
    children = {name: changed(child, chance, others) for name, child in value.items()}
    for name in [b"a", b"b", b"c"]:
        move = chance.choice(["stay", "stay", "stay", "go", "become"])
        if move == "go":
            children.pop(name, None)
        if move == "become" and others:
            children[name] = chance.choice(others)
    return (chance.choice([kind] * 4 + ["directory", "opaque"]), children, facts)


@pytest.mark.parametrize("stacking", ["overlay", "graft"])
@pytest.mark.stress
def test_a_difference_on_an_earlier_commit_shows_the_later_commit(stacking):
    namespaces = probe_namespaces(Bwrap())
    compared = []

    def seen(images, tmp_dir):
        if stacking == "graft":
            images = [graft_images(images[0], images[1:], tmp_dir / f"fat-{len(images)}.sqsh")]
        tree = seen_on_an_overlay(images, tmp_dir, namespaces)
        return {name: facts._replace(mtime=0) for name, facts in tree.items()}

    @settings(max_examples=EXAMPLES)
    @given(trees, trees, st.integers())
    def check(base_node, earlier_node, seed):
        others = [*base_node[1].values(), *earlier_node[1].values()]
        later_node = changed(earlier_node, random.Random(seed), others)
        tmp_dir = Path(tempfile.mkdtemp())
        try:
            paths = [tmp_dir / name for name in ("base", "earlier", "later", "difference")]
            below = {}
            for path, node in zip(paths, (base_node, earlier_node, later_node), strict=False):
                create_node(os.fsencode(path), ("directory", *node[1:]), [])
                drop_idle_whiteouts(path, below)
                below = snapshot(paths[0])
            packed = partial(pack_as_root, tmp_dir)
            base, earlier, later = map(packed, paths[:3])
            with has_path_in([base]) as is_below:
                lists = list_files(paths[2]), list_files(paths[1])
                write_difference(paths[2], *lists, is_below, paths[3])
            assert seen([base, earlier, packed(paths[3])], tmp_dir) == seen([base, later], tmp_dir)
            compared.append(seed)
        except CannotDiffer:
            pass
        finally:
            remove_tree(tmp_dir)

    check()
    assert len(compared) > EXAMPLES / 2


def pack_as_root(tmp_dir, path):
    return pack(path, tmp_dir / f"{path.name}.sqsh", "-all-root", "-mem", "64M")


def test_a_hard_link_holds_when_only_one_of_its_directories_is_replaced(tmp_dir):
    earlier, later, difference = (tmp_dir / name for name in ("earlier", "later", "difference"))
    for top in (earlier, later):
        (top / "replaced").mkdir(parents=True)
        (top / "one").write_text("same")
        (top / "unlinked").write_text("same")
        os.link(top / "one", top / "replaced/other")
    os.setxattr(later / "replaced", OPAQUE, b"y")
    write_difference(later, list_files(later), list_files(earlier), lambda name: True, difference)
    assert (difference / "one").samefile(difference / "replaced/other")
    assert not (difference / "unlinked").exists()
