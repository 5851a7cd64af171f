"""Everything about a directory tree that an image must preserve.

User-mode Linux imports this module, and is slow at it. So it imports nothing of the project.
"""

import hashlib
import os
import stat
from collections import defaultdict
from typing import NamedTuple


class Facts(NamedTuple):
    mode: int
    owner: tuple
    mtime: int
    content: object
    xattrs: dict
    inode: object  # after `with_links`: all the names that it has


def snapshot(root):
    """The `Facts` of each path under `root`. The root's own name is b""."""
    found = {}
    pending = [b""]
    for name in pending:
        path = os.path.join(os.fsencode(root), name)
        status = os.lstat(path)
        content = None
        if stat.S_ISDIR(status.st_mode):
            pending += [os.path.join(name, child) for child in os.listdir(path)]
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                content = (status.st_size, hashlib.file_digest(file, "sha1").hexdigest())
        owner = (status.st_uid, status.st_gid)
        found[name] = Facts(
            status.st_mode,
            owner,
            int(status.st_mtime),
            content,
            _xattrs(path),
            (root, status.st_dev, status.st_ino),
        )
    return found


def with_links(tree):
    """Replace inode numbers, which differ between copies of a tree, by the names of each inode."""
    names = defaultdict(list)
    for name, facts in sorted(tree.items()):
        names[facts.inode].append(name)
    return {name: facts._replace(inode=names[facts.inode]) for name, facts in tree.items()}


def _xattrs(path):
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError:  # an image without any
        return {}
    return {
        name: os.getxattr(path, name, follow_symlinks=False)
        for name in names
        if name != "security.selinux"
    }
