"""A grafted image equals the merged tree, as other programs read it."""

import os
import random
import stat
import struct
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fatsqsh.bake.tree_difference import CannotDiffer, list_files, write_difference
from fatsqsh.container.bwrap import Bwrap
from fatsqsh.container.roots import overlay, unpacked
from fatsqsh.container.runtime import probe_namespaces
from fatsqsh.core.files import remove_tree
from fatsqsh.squashfs import copy
from fatsqsh.squashfs.graft import Graft
from fatsqsh.squashfs.image import Image, options_like
from fatsqsh.squashfs.reader import has_path_in, read_tree
from fatsqsh.squashfs.superblock import LAYOUT, PAGE, ImageError
from tests.support.artifacts import pack, unpack
from tests.support.kernel import UML, kernel_snapshot
from tests.support.trees import mounted, snapshot, with_links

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
ROOTS_MODES = [] if os.geteuid() else [0o2750, 0o4711]  # unsquashfs restores these only for root
OPAQUE = "user.overlay.opaque"

# A node of a random tree is (kind, value, attributes). The value is a directory's children, a
# file's size, or else a number that picks the target of a link.
# Few names, so that the two trees collide often.
names = st.sampled_from([b"a", b"b", b"c", b"\xff\xfe", "é x\n".encode(), b"L" * 255])
attributes = st.fixed_dictionaries(
    {
        "mode": st.sampled_from([0o700, 0o755, 0o1777, *ROOTS_MODES]),
        "owner": st.sampled_from([(0, 0), (1000, 100), (70000, 2**31)]),
        "mtime": st.integers(0, 2**31 - 1),
        "xattrs": st.dictionaries(
            st.sampled_from(["user.a", "user.b"]), st.sampled_from([b"1", b"\0v", b"v" * 900])
        ),
    }
)
sizes = st.sampled_from([0, 1, 4095, 4096, 4097, 40_000, 131_072, 300_001])
leaves = st.one_of(
    st.tuples(st.sampled_from(["random", "text", "sparse"]), sizes, attributes),
    st.tuples(
        st.sampled_from(["symlink", "fifo", "hard link", "whiteout"]),
        st.integers(1, 300),
        attributes,
    ),
)


def directories(entries):
    return st.tuples(
        st.sampled_from(["directory"] * 3 + ["opaque"]), st.dictionaries(names, entries), attributes
    )


trees = directories(st.recursive(leaves, directories, max_leaves=12) | directories(leaves))


def write_file(path, kind, size, seed):
    with open(path, "wb") as file:
        if kind == "sparse":
            file.seek(size * 3)
        if kind == "random":
            file.write(random.Random(seed).randbytes(size))
        else:
            file.write(b"x" * size)


def create_node(path, node, files):
    """Put a random node on disk. `files` collects the regular files, for hard links to point at."""
    kind, value, facts = node
    if kind == "hard link" and files:
        os.link(files[value % len(files)], path)
        return
    if kind in ("directory", "opaque"):
        os.mkdir(path)
        for name, child in value.items():
            create_node(os.path.join(path, name), child, files)
        if kind == "opaque":
            os.setxattr(path, OPAQUE, b"y")
    elif kind == "symlink":
        os.symlink(b"../\xff" * value, path)
    elif kind == "fifo":
        os.mknod(path, stat.S_IFIFO)
    elif kind == "whiteout":
        os.mknod(path, stat.S_IFCHR)
    else:
        write_file(path, kind, value, seed=facts["mtime"])
        files.append(path)
    if os.geteuid() == 0:
        os.lchown(path, *facts["owner"])
    if kind not in ("symlink", "fifo", "whiteout"):
        os.chmod(path, facts["mode"])
        for name, data in facts["xattrs"].items():
            os.setxattr(path, name, data)
    os.utime(path, (0, facts["mtime"]), follow_symlinks=False)


def merged(lower, upper):
    """What overlayfs shows of two snapshots."""
    # An opaque directory, or anything but a directory, hides what the lower tree has under it.
    hidden = tuple(
        name + b"/"
        for name, facts in upper.items()
        if name and (OPAQUE in facts.xattrs or not stat.S_ISDIR(facts.mode))
    )
    visible = {name: facts for name, facts in lower.items() if not name.startswith(hidden)}
    tree = {}
    for name, facts in (visible | upper).items():
        if stat.S_ISCHR(facts.mode):  # a whiteout, which stands for a removed file
            continue
        xattrs = {key: value for key, value in facts.xattrs.items() if key != OPAQUE}
        tree[name] = facts._replace(xattrs=xattrs)
    return tree


def without_xattrs(tree):
    return {name: facts._replace(xattrs={}) for name, facts in tree.items()}


def graft(base_path, uppers, output_path):
    with Image(base_path) as base:
        options = [*options_like(base), "-mem", "64M"]
    layers = [pack(upper, f"{upper}.sqsh", *options) for upper in uppers]
    return graft_images(base_path, layers, output_path)


def graft_images(base_path, layers, output_path):
    with Image(base_path) as base, open(output_path, "w+b") as output:
        plan = Graft(base)
        for layer in layers:
            plan.add(Image(layer))
        for image, offset, length in plan.extents:
            assert offset % PAGE == 0
            sum(copy.copy_start(image.descriptor, length, output.fileno(), offset, local=True))
        copy.write_all(output.fileno(), plan.write_tables(output.fileno(), read_tree(base)), 0)
        for extent in plan.extents[1:]:
            os.close(extent.image.descriptor)
    return output_path


def assert_reads_as(image, expected, by_kernel=True):
    assert with_links(snapshot(unpack(image, Path(f"{image}.unpacked")))) == with_links(expected)
    with mounted(image, Path(f"{image}.mounted")) as directory:
        assert with_links(snapshot(directory)) == with_links(expected)
    if by_kernel and UML:
        assert with_links(kernel_snapshot(image)) == with_links(without_xattrs(expected))


def check_random_trees(packing, examples, by_kernel=False):
    @settings(max_examples=examples)
    @given(st.lists(trees, min_size=2, max_size=3), st.booleans())
    def check(nodes, one_by_one):
        tmp_dir = Path(tempfile.mkdtemp())
        try:
            paths = [tmp_dir / str(number) for number in range(len(nodes))]
            for path, node in zip(paths, nodes, strict=True):
                create_node(os.fsencode(path), node, [])
            lower, *uppers = paths
            expected = snapshot(lower)
            if "-no-xattrs" in packing:
                expected = without_xattrs(expected)
            for upper in uppers:
                expected = merged(expected, snapshot(upper))
            image = pack(lower, tmp_dir / "base.sqsh", *packing.split(), "-mem", "64M")
            if one_by_one:
                for upper in uppers:
                    image = graft(image, [upper], Path(f"{image}+"))
            else:
                image = graft(image, uppers, Path(f"{image}+"))
            assert_reads_as(image, expected, by_kernel)
        finally:
            remove_tree(tmp_dir)

    check()


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.sampled
def test_random_trees(packing):
    check_random_trees(packing, 40)


@pytest.mark.stress
@pytest.mark.parametrize("packing", PACKINGS)
def test_many_random_trees(packing):
    check_random_trees(packing, 125)


@pytest.mark.stress
@pytest.mark.skipif(not UML, reason="user-mode-linux is not installed")
@pytest.mark.parametrize("packing", PACKINGS)
def test_random_trees_as_the_kernel_reads_them(packing):
    check_random_trees(packing, 4, by_kernel=True)


def drop_idle_whiteouts(path, below):
    """An overlay writes a whiteout only over something, so no real layer has any other."""
    tree = snapshot(path)
    whiteouts = {name for name, facts in tree.items() if stat.S_ISCHR(facts.mode)}
    visible = merged(below, {name: tree[name] for name in tree.keys() - whiteouts})
    for name in whiteouts - visible.keys():
        os.unlink(os.path.join(os.fsencode(path), name))


def seen_on_an_overlay(images, work, namespaces):
    with overlay(images, work, namespaces) as root:
        holder = root.enter[-1]
        tree = snapshot(f"/proc/{holder}/root{root.path}")
    del tree[b""]  # the top is the job's own directory for writes
    return with_links(tree)


def seen_unpacked(images, work, namespaces):
    tree = snapshot(unpacked(images, work, namespaces).path)
    for facts in tree.values():
        facts.xattrs.pop(OPAQUE, None)  # it means nothing outside an overlay
    return with_links(tree)


@pytest.mark.parametrize("examples", [25, pytest.param(200, marks=pytest.mark.stress)])
@pytest.mark.parametrize("seen", [seen_on_an_overlay, seen_unpacked])
@pytest.mark.sampled
def test_a_job_sees_the_same_in_stacked_layers_as_in_their_graft(seen, examples):
    namespaces = probe_namespaces(Bwrap())

    @settings(max_examples=examples)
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


@pytest.mark.parametrize("examples", [40, pytest.param(200, marks=pytest.mark.stress)])
@pytest.mark.parametrize("stacking", ["overlay", "graft"])
def test_a_difference_on_an_earlier_commit_shows_the_later_commit(stacking, examples):
    namespaces = probe_namespaces(Bwrap())
    compared = []

    def seen(images, tmp_dir):
        if stacking == "graft":
            images = [graft_images(images[0], images[1:], tmp_dir / f"fat-{len(images)}.sqsh")]
        tree = seen_on_an_overlay(images, tmp_dir, namespaces)
        return {name: facts._replace(mtime=0) for name, facts in tree.items()}

    @settings(max_examples=examples)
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
    assert len(compared) > examples / 2


def pack_as_root(tmp_dir, path):
    return pack(path, tmp_dir / f"{path.name}.sqsh", "-all-root", "-mem", "64M")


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


def test_a_directory_of_ten_thousand_entries(pair):
    lower, upper = pair
    for number in range(10_000):
        tree = upper if number % 3 else lower
        name = f"{number}-{'n' * (number % 60)}"
        (tree / "d" / name).write_text(str(number))
    assert_reads_as(graft_pair(lower, upper), merged(snapshot(lower), snapshot(upper)))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.sampled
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


@pytest.mark.parametrize(
    "broken", [["_clone"], ["_clone", "_direct"], ["_clone", "_direct", "_in_kernel"]]
)
def test_each_way_of_copying_goes_on_where_another_stopped(tmp_dir, monkeypatch, broken):
    def one_page_and_then_refuse(source, output, start, stop, shift):
        yield os.pwrite(output, os.pread(source, PAGE, start), start + shift)
        raise OSError(18, "Invalid cross-device link")

    for name in broken:
        monkeypatch.setattr(copy, name, one_page_and_then_refuse)
    data = os.urandom(10 * PAGE + 7)
    (tmp_dir / "source").write_bytes(data)
    with open(tmp_dir / "source", "rb") as source, open(tmp_dir / "copy", "wb") as output:

        def copy_start(length):
            return sum(copy.copy_start(source.fileno(), length, output.fileno(), PAGE, local=True))

        assert copy_start(len(data)) == len(data)
        with pytest.raises(ImageError, match="cut short"):
            copy_start(len(data) + PAGE)
    assert (tmp_dir / "copy").read_bytes() == bytes(PAGE) + data
