"""An image's files in memory, and how an overlay's changes apply to them."""

from __future__ import annotations

DIRECTORY, FILE, SYMLINK, BLOCK_DEVICE, CHARACTER_DEVICE, FIFO, SOCKET = range(1, 8)
EXTENDED = 7  # added to a kind for the larger form of its inode
NO_INDEX = 2**32 - 1  # of a fragment or a set of xattrs

XATTR_PREFIXES = (b"user.", b"trusted.", b"security.")
Xattrs = tuple[tuple[int, bytes, bytes], ...]  # index of the prefix, rest of the name, value

_OPAQUE = (0, b"overlay.opaque", b"y")


class Node:
    """One inode. Hard links are the same Node under several names."""

    __slots__ = (
        *("kind", "mode", "uid", "gid", "mtime", "xattrs"),
        *("children", "payload", "start", "size", "sparse", "fragment", "offset"),
        *("links", "number", "reference"),
    )

    children: dict[bytes, Node]  # of a directory
    payload: bytes  # a file's list of block sizes, a link's target, or a device's number
    start: int  # this and the next four are for a file
    size: int
    sparse: int
    fragment: int
    offset: int

    def __init__(self, kind: int, mode: int, uid: int, gid: int, mtime: int) -> None:
        self.kind, self.mode, self.uid, self.gid, self.mtime = kind, mode, uid, gid, mtime
        self.xattrs: Xattrs = ()
        self.links = self.number = self.reference = 0  # for the writer


def merge(lower: Node, upper: Node) -> None:
    """Apply the upper directory of an overlay to the tree `lower`, in place."""
    pending = [(lower, upper)]
    while pending:
        below, above = pending.pop()
        below.mode, below.uid, below.gid, below.mtime = (
            above.mode,
            above.uid,
            above.gid,
            above.mtime,
        )
        below.xattrs = above.xattrs
        for name, node in above.children.items():
            old = below.children.get(name)
            if (
                node.kind == DIRECTORY
                and old
                and old.kind == DIRECTORY
                and _OPAQUE not in node.xattrs
            ):
                pending.append((old, node))
            else:
                # A whiteout is a device node. So it takes the name here, and `tidy` then drops it.
                below.children[name] = node


def tidy(root: Node) -> None:
    """Drop what the overlay and the builder's SELinux left, and device nodes, which an ordinary user cannot unpack."""
    directories = [root]
    for directory in directories:
        for name, node in list(directory.children.items()):
            if node.kind == DIRECTORY:
                directories.append(node)
            elif node.kind in (BLOCK_DEVICE, CHARACTER_DEVICE):
                del directory.children[name]
            elif node.xattrs:
                node.xattrs = _own(node.xattrs)
        directory.xattrs = _own(directory.xattrs)


def _own(xattrs: Xattrs) -> Xattrs:
    return tuple(
        (prefix, name, value)
        for prefix, name, value in xattrs
        if not (prefix == 0 and name.startswith(b"overlay.")) and (prefix, name) != (2, b"selinux")
    )
