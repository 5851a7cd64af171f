"""A Dockerfile with its context, and what its image has changed of the base."""

import hashlib
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.files import remove_tree
from tests.support import artifacts

# fatsqsh adds these to every image.
_OURS = (".fatsqsh", "etc/environment", "etc/rc", "etc/login.defs", "usr/local/bin/nvidia")


class Link(NamedTuple):
    target: str


class WithMode(NamedTuple):
    mode: int
    content: str | None  # None for a directory


def write_files(top, files):
    """Each file is a text, bytes, a `Link` or a `WithMode`. None removes it."""
    for name, content in files.items():
        path = top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        mode, content = content if isinstance(content, WithMode) else (None, content)
        if isinstance(content, Link):
            path.symlink_to(content.target)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif mode:
            path.mkdir(exist_ok=True)
        if mode:
            path.chmod(mode)


def use_dockerfile(fat, text, files=()):
    """Make `fat`'s request this Dockerfile, in context/. `fat`'s base replaces its first FROM."""
    context = fat.tmp_dir / "context"
    write_files(context, {"Dockerfile": text, **dict(files)})
    fat.env |= {"FATSQSH_DOCKERFILE": context / "Dockerfile", "FATSQSH_TARBALL": None}
    fat.recipe(None)
    return context


def lines_that_ran(answer):
    """The lines of the instructions that a build performed, in any stage."""
    return set(
        map(int, re.findall(r"Dockerfile:(\d+) (?:RUN|COPY|ADD) .*: done in", answer.stderr))
    )


def listing(root):
    """A line for each path: its mode, and its text, its hash or its target."""
    found = {}
    for directory, directories, files in os.walk(root):
        for path in (Path(directory, name) for name in (*directories, *files)):
            status = path.lstat()
            line = stat.filemode(status.st_mode)
            if path.is_symlink():
                line = f"-> {os.readlink(path)}"
            elif path.is_file():
                data = path.read_bytes()
                is_text = data.isascii() and len(data) < 1000 and b"\0" not in data
                line += f" {data.decode() if is_text else hashlib.sha1(data).hexdigest()}"
            found[str(path.relative_to(root))] = line
    return found


def listing_of_image(image, scratch):
    root = artifacts.unpack(image, scratch / "unpacked")
    found = listing(root)
    remove_tree(root)
    return found


def changes(before, after):
    """A path that is gone has None."""
    names = sorted(name for name in {*before, *after} if not name.startswith(_OURS))
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}
