"""Random layers, and what they give when they are merged: in theory, grafted or mounted."""

import os
import random
import stat

from hypothesis import strategies as st

from fatsqsh.container.roots import overlay
from fatsqsh.export.graft import Graft
from fatsqsh.squashfs import copy
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import PAGE
from tests.support.trees import snapshot, with_links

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
    """Put a random node on disk. `files` collects files and whiteouts, for hard links to name."""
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
        files.append(path)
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
