"""An image's files in memory, and how an overlay's changes apply to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

# The kinds of inode. They are plain numbers and not an enum, since the reader and the writer would
# have to convert or look one up several times for each of an image's files.
DIRECTORY = 1
FILE = 2
SYMLINK = 3
BLOCK_DEVICE = 4
CHARACTER_DEVICE = 5
FIFO = 6
SOCKET = 7
EXTENDED = 7  # added to a kind for the larger form of its inode
NO_INDEX = 2**32 - 1  # of a fragment or a set of xattrs

XATTR_PREFIXES = (b"user.", b"trusted.", b"security.")
Xattrs = tuple[tuple[int, bytes, bytes], ...]  # index of the prefix, rest of the name, value

_USER = XATTR_PREFIXES.index(b"user.")
_SECURITY = XATTR_PREFIXES.index(b"security.")
# An overlay puts this on a directory that replaces the lower one, rather than adding to it.
_OPAQUE = (_USER, b"overlay.opaque", b"y")


class Node:
    """One inode. Hard links are the same Node under several names."""

    __slots__ = (
        *("kind", "mode", "uid", "gid", "mtime", "xattrs"),
        *("children", "payload", "start", "size", "sparse", "fragment", "offset"),
        *("links", "number", "reference"),
    )

    children: dict[bytes, Node]  # of a directory
    payload: bytes  # a file's list of block sizes, a link's target, or a device's number
    # The rest are for a file.
    start: int  # where its first block lies in the image
    size: int
    sparse: int  # how many of its bytes are holes
    fragment: int  # the index of the shared block that holds its tail
    offset: int  # of the tail in that block

    def __init__(self, kind: int, mode: int, uid: int, gid: int, mtime: int) -> None:
        self.kind = kind
        self.mode = mode
        self.uid = uid
        self.gid = gid
        self.mtime = mtime
        self.xattrs: Xattrs = ()
        # The writer fills these in.
        self.links = 0
        self.number = 0
        self.reference = 0


def is_opaque(directory: Node) -> bool:
    """Whether `directory` hides the directory of the same name in the layers below."""
    return _OPAQUE in directory.xattrs


def directories_of(top: Node, path: bytes = b"") -> Iterator[tuple[bytes, Node]]:
    """Each directory with its path, before those within it."""
    directories = [(path, top)]  # it grows as the loop goes
    for path, directory in directories:
        yield path, directory
        for name, node in directory.children.items():
            if node.kind == DIRECTORY:
                directories.append((path + b"/" + name, node))


def user_xattrs(node: Node) -> dict[bytes, bytes]:
    """The only kind that an ordinary user can set."""
    return {b"user." + name: value for prefix, name, value in node.xattrs if prefix == _USER}


def is_device(node: Node) -> bool:
    return node.kind in (BLOCK_DEVICE, CHARACTER_DEVICE)


def is_whiteout(node: Node) -> bool:
    """Whether `node` hides the file of the same name in the layers below."""
    return node.kind == CHARACTER_DEVICE and not any(node.payload)


def merge(lower: Node, upper: Node) -> None:
    """Apply the upper directory of an overlay to the tree `lower`, in place.

    `lower` may be a layer itself. What it hid of the images below stays hidden.
    """
    pending = [(lower, upper)]
    while pending:
        below, above = pending.pop()
        below.mode = above.mode
        below.uid = above.uid
        below.gid = above.gid
        below.mtime = above.mtime
        below.xattrs = _opaque(above.xattrs) if is_opaque(below) else above.xattrs
        for name, new in above.children.items():
            old = below.children.get(name)
            if old and _adds_to(old, new):
                pending.append((old, new))
            else:
                # An overlay records a removal as a device node, a whiteout. It takes the name
                # here like any other file, and `tidy` then drops it.
                below.children[name] = new
                if old and new.kind == DIRECTORY:
                    new.xattrs = _opaque(new.xattrs)


def _opaque(xattrs: Xattrs) -> Xattrs:
    return xattrs if _OPAQUE in xattrs else (*xattrs, _OPAQUE)


def drop_idle_whiteouts(layer: Node, is_below: Callable[[bytes], bool]) -> None:
    """An overlay lists a whiteout as a broken file, in a directory that no lower image adds to."""
    directories = [(layer, b"", False)]  # it grows as the loop goes
    for directory, prefix, is_hidden in directories:
        for name, node in list(directory.children.items()):
            if node.kind == DIRECTORY:
                directories.append((node, prefix + name + b"/", is_hidden or is_opaque(node)))
            elif node.kind == CHARACTER_DEVICE and (is_hidden or not is_below(prefix + name)):
                del directory.children[name]


def _adds_to(old: Node, new: Node) -> bool:
    return old.kind == DIRECTORY and new.kind == DIRECTORY and not is_opaque(new)


def tidy(root: Node) -> None:
    """Drop the builder's xattrs, and device nodes, which an ordinary user could not unpack."""
    directories = [root]  # it grows as the loop goes
    for directory in directories:
        for name, node in list(directory.children.items()):
            if node.kind == DIRECTORY:
                directories.append(node)
            elif node.kind in (BLOCK_DEVICE, CHARACTER_DEVICE):
                del directory.children[name]
            elif node.xattrs:
                node.xattrs = _without_builder_xattrs(node.xattrs)
        directory.xattrs = _without_builder_xattrs(directory.xattrs)


def _without_builder_xattrs(xattrs: Xattrs) -> Xattrs:
    """Leave out the overlay's bookkeeping, and the labels of the build node's SELinux."""
    kept = []
    for prefix, name, value in xattrs:
        if prefix == _USER and name.startswith(b"overlay."):
            continue
        if prefix == _SECURITY and name == b"selinux":
            continue
        kept.append((prefix, name, value))
    return tuple(kept)
