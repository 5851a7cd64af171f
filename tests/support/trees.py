"""Everything about a directory tree that an image must preserve."""

import hashlib
import os
import stat
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

from tests.support.driver import wait_until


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
