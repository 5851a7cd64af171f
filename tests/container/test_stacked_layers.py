"""Layers that are mounted or unpacked show a job what their graft shows."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fatsqsh.container.bwrap import Bwrap
from fatsqsh.container.roots import unpacked
from fatsqsh.container.runtime import probe_namespaces
from fatsqsh.core.files import remove_tree
from tests.support.artifacts import pack
from tests.support.random_layers import (
    OPAQUE,
    create_node,
    drop_idle_whiteouts,
    graft_images,
    merged,
    seen_on_an_overlay,
    trees,
)
from tests.support.trees import snapshot, with_links


def seen_unpacked(images, work, namespaces):
    tree = snapshot(unpacked(images, work, namespaces).path)
    for facts in tree.values():
        facts.xattrs.pop(OPAQUE, None)  # it means nothing outside an overlay
    return with_links(tree)


@pytest.mark.parametrize("seen", [seen_on_an_overlay, seen_unpacked])
@pytest.mark.stress
def test_a_job_sees_the_same_in_stacked_layers_as_in_their_graft(seen):
    namespaces = probe_namespaces(Bwrap())

    @settings(max_examples=100)
    @given(st.lists(trees, min_size=2, max_size=3))
    def check(nodes):
        tmp_dir = Path(tempfile.mkdtemp())
        try:
            images = []
            below = {}
            for number, node in enumerate(nodes):
                path = tmp_dir / str(number)
                create_node(os.fsencode(path), node, [])
                drop_idle_whiteouts(path, below)
                below = merged(below, snapshot(path))
                images.append(pack(path, tmp_dir / f"{number}.sqsh", "-all-root", "-mem", "64M"))
            fat = graft_images(images[0], images[1:], tmp_dir / "fat.sqsh")
            assert seen(images, tmp_dir, namespaces) == seen([fat], tmp_dir, namespaces)
        finally:
            remove_tree(tmp_dir)

    check()
