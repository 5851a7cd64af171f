"""Unpacks a layer over a root, with the result that an overlay would show."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import DIRECTORY, Node, is_opaque
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure


def unpack_layer(layer: Path, root: Path) -> None:
    try:
        with Image(layer) as image:
            tree = read_tree(image)
    except ImageError as error:
        raise Failure(Cause.BASE, f"the layer {layer} is damaged: {error}") from None
    # Beside the root and then moved in: unsquashfs could follow a link of the root's.
    unpacked = root.with_name("layer")
    mksquashfs.unpack(layer, unpacked)
    _move_in(tree, os.fsencode(unpacked), os.fsencode(root))
    remove_tree(unpacked)


def _move_in(top: Node, unpacked: bytes, root: bytes) -> None:
    merged = [(top, unpacked, root)]  # it grows as the loop goes
    for directory, source, target in merged:
        tasks.checkpoint()
        os.chmod(source, 0o700)
        os.chmod(target, 0o700)
        for name, node in directory.children.items():
            old = os.path.join(target, name)
            new = os.path.join(source, name)
            if node.kind == DIRECTORY and not is_opaque(node) and _is_directory(old):
                merged.append((node, new, old))
                continue
            _remove(old)
            if node.kind == DIRECTORY:
                os.chmod(new, 0o700)  # moving a directory writes to it
                os.rename(new, old)
                _restore(node, old)
            elif os.path.lexists(new):  # a whiteout is a device, and so was not unpacked
                os.rename(new, old)
    for directory, source, target in reversed(merged):
        _copy_xattrs(source, target)
        _restore(directory, target)


def _is_directory(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: bytes) -> None:
    if _is_directory(path):
        remove_tree(Path(os.fsdecode(path)))
    elif os.path.lexists(path):
        os.unlink(path)


def _copy_xattrs(source: bytes, target: bytes) -> None:
    with suppress(OSError):  # the file system may have none
        for name in os.listxattr(target):
            if name.startswith("user."):
                os.removexattr(target, name)
        for name in os.listxattr(source):
            if name.startswith("user.") and not name.startswith("user.overlay."):
                os.setxattr(target, name, os.getxattr(source, name))


def _restore(node: Node, path: bytes) -> None:
    os.chmod(path, stat.S_IMODE(node.mode))
    os.utime(path, (node.mtime, node.mtime))
