"""A grafted image equals the merged tree, as other programs read it."""

import os
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fatsqsh.core.files import remove_tree
from fatsqsh.export.graft import Graft
from fatsqsh.squashfs import copy
from fatsqsh.squashfs.image import Image, options_like
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import LAYOUT
from tests.support.artifacts import pack, unpack
from tests.support.driver import wait_until
from tests.support.kernel import UML, kernel_snapshots
from tests.support.marks import stress
from tests.support.random_layers import (
    OPAQUE,
    create_node,
    graft_images,
    merged,
    trees,
)
from tests.support.trees import snapshot, with_links

PACKINGS = [
    "-comp lzo -noD",
    "-comp gzip -b 4096",
    "-comp zstd -b 1M",
    "-comp lz4 -b 16K -no-fragments",
    "-comp xz -b 64K -Xdict-size 50%",
    "-comp gzip -no-xattrs -no-exports",
    "-comp lzo -noI -noF -noX -b 8K",
    "-comp zstd -always-use-fragments -b 32K -nopad",
]


def without_xattrs(tree):
    return {name: facts._replace(xattrs={}) for name, facts in tree.items()}


def graft(base_path, uppers, output_path):
    with Image(base_path) as base:
        options = [*options_like(base), "-mem", "64M"]
    layers = [pack(upper, f"{upper}.sqsh", *options) for upper in uppers]
    return graft_images(base_path, layers, output_path)


@contextmanager
def mounted(image, directory):
    directory.mkdir()
    with subprocess.Popen(["squashfuse_ll", "-f", image, directory]) as driver:
        try:
            wait_until(lambda: directory.is_mount() or driver.poll() is not None)
            assert directory.is_mount()
            yield directory
        finally:
            subprocess.run(["fusermount3", "-uz", directory])
            driver.kill()


def assert_programs_read(image, expected):
    assert with_links(snapshot(unpack(image, Path(f"{image}.unpacked")))) == with_links(expected)
    with mounted(image, Path(f"{image}.mounted")) as directory:
        assert with_links(snapshot(directory)) == with_links(expected)


def assert_kernel_reads(expected_of_images):
    seen = kernel_snapshots(list(expected_of_images))
    for tree, expected in zip(seen, expected_of_images.values(), strict=True):
        assert with_links(tree) == with_links(without_xattrs(expected))


def assert_reads_as(image, expected):
    assert_programs_read(image, expected)
    if UML:
        assert_kernel_reads({image: expected})


def graft_trees(base, packing, lower, uppers, one_by_one):
    """The image, and the tree that it must hold."""
    expected = snapshot(lower)
    if "-no-xattrs" in packing:
        expected = without_xattrs(expected)
    for upper in uppers:
        expected = merged(expected, snapshot(upper))
    image = pack(lower, base, *packing.split(), "-mem", "64M")
    for together in [[upper] for upper in uppers] if one_by_one else [uppers]:
        image = graft(image, together, Path(f"{image}+"))
    return image, expected


def check_random_trees(packings, examples, by_kernel=False):
    @settings(max_examples=examples)
    @given(st.lists(trees, min_size=2, max_size=3), st.booleans())
    def check(nodes, one_by_one):
        tmp_dir = Path(tempfile.mkdtemp())
        try:
            paths = [tmp_dir / str(number) for number in range(len(nodes))]
            for path, node in zip(paths, nodes, strict=True):
                create_node(os.fsencode(path), node, [])
            lower, *uppers = paths
            expected_of_images = dict(
                graft_trees(tmp_dir / f"base-{number}", packing, lower, uppers, one_by_one)
                for number, packing in enumerate(packings)
            )
            for image, expected in expected_of_images.items():
                assert_programs_read(image, expected)
            if by_kernel:
                assert_kernel_reads(expected_of_images)
        finally:
            remove_tree(tmp_dir)

    check()


@pytest.mark.parametrize(
    "packings, examples",
    [pytest.param(PACKINGS[:1], 125, id="Enroot's"), stress(PACKINGS[1:], 50, id="others")],
)
def test_random_trees(packings, examples):
    check_random_trees(packings, examples)


@pytest.mark.stress
@pytest.mark.skipif(not UML, reason="user-mode-linux is not installed")
def test_random_trees_as_the_kernel_reads_them():
    check_random_trees(PACKINGS, 4, by_kernel=True)


@pytest.fixture
def pair(tmp_dir):
    """A lower and an upper tree, each with an empty directory `d`."""
    for name in ("lower", "upper"):
        (tmp_dir / name / "d").mkdir(parents=True)
    return tmp_dir / "lower", tmp_dir / "upper"


def graft_pair(lower, upper, packing="-comp lzo -noD"):
    base = pack(lower, lower.with_suffix(".sqsh"), *packing.split())
    return graft(base, [upper], lower.parent / "fat.sqsh")


def test_a_directory_and_a_file_replace_each_other(pair):
    lower, upper = pair
    for tree, file, directory in ((lower, "x", "y"), (upper, "y", "x")):
        (tree / file).write_text(file)
        (tree / directory).mkdir()
        (tree / directory / "inner").write_text(directory)
    (lower / "d/gone").write_text("gone")
    os.setxattr(upper / "d", OPAQUE, b"y")
    expected = merged(snapshot(lower), snapshot(upper))
    assert sorted(expected) == [b"", b"d", b"x", b"x/inner", b"y"]
    assert_reads_as(graft_pair(lower, upper), expected)


@pytest.mark.stress
def test_a_directory_of_ten_thousand_entries(pair):
    lower, upper = pair
    for number in range(10_000):
        tree = upper if number % 3 else lower
        name = f"{number}-{'n' * (number % 60)}"
        (tree / "d" / name).write_text(str(number))
    assert_reads_as(graft_pair(lower, upper), merged(snapshot(lower), snapshot(upper)))


@pytest.mark.parametrize("side", [0, 1])
def test_a_sparse_file_over_four_gibibytes(pair, tmp_dir, side):
    size = (4 << 30) + 12345
    with open(pair[side] / "large", "wb") as file:
        file.write(b"head")
        file.seek(size - 4)
        file.write(b"tail")
    image = graft_pair(*pair, "-comp lz4 -b 1M")
    with mounted(image, tmp_dir / "mounted") as directory:
        for path in (directory / "large", unpack(image, tmp_dir / "unpacked") / "large"):
            with open(path, "rb") as file:
                assert file.read(8) == b"head\0\0\0\0"
                file.seek(size - 8)
                assert file.read() == b"\0\0\0\0tail"
    assert (tmp_dir / "unpacked/large").stat().st_blocks < 10_000


def test_changes_that_land_beyond_four_gibibytes(pair, tmp_dir):
    lower, upper = pair
    (upper / "blocks").write_bytes(os.urandom(300_000))
    (upper / "fragment").write_text("small")
    with (
        Image(pack(lower, tmp_dir / "lower.sqsh")) as base,
        open(tmp_dir / "fat.sqsh", "w+b") as output,
    ):
        plan = Graft(base)
        plan.end += 5 << 30  # as if the base were that large
        with Image(pack(upper, tmp_dir / "upper.sqsh")) as layer:
            plan.add(layer)
            for image, offset, length in plan.extents:
                sum(copy.copy_start(image.descriptor, length, output.fileno(), offset))
            copy.write_all(output.fileno(), plan.write_tables(output.fileno(), read_tree(base)), 0)
    assert_reads_as(tmp_dir / "fat.sqsh", merged(snapshot(lower), snapshot(upper)))


def test_the_bases_blocks_keep_their_offsets(pair, tmp_dir):
    (pair[0] / "data").write_bytes(os.urandom(500_000))
    result = graft_pair(*pair).read_bytes()
    base = (tmp_dir / "lower.sqsh").read_bytes()
    (end,) = struct.unpack_from("<Q", base, 64)  # the inode table starts where the blocks end
    assert end > 500_000
    assert result[LAYOUT.size : end] == base[LAYOUT.size : end]
