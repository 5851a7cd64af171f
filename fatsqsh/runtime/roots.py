"""A writable root for containers: an overlay on mounted images, or an unpacked image."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.namespace import Namespaces
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.support import process
from fatsqsh.support.errors import NeedsPlainBuild

# Holds the mounts in a namespace that containers then join. Relative paths keep commas and colons out of the options.
# `volatile` keeps the unmount from syncing the whole file system.
_MOUNT = """
cd "$1" && shift || exit
lower= count=0
while [ "$#" -gt 0 ]; do
    count=$((count + 1)) && mkdir "lower$count" || exit
    $1 -f "$2" "lower$count" &
    shift 2
    until mountpoint -q "lower$count"; do kill -0 $! 2>/dev/null && sleep 0.005 || exit; done
    lower=lower$count${lower:+:}$lower
done
chmod --reference="lower$count" upper &&
    mount -t overlay -o "lowerdir=$lower,upperdir=upper,workdir=work,userxattr,volatile" overlay root || exit
echo "mounted $$"
wait
"""

# Mount points and login records that a runtime may add to a root.
_TRACES = (
    ".lock",
    "etc/hosts",
    "etc/resolv.conf",
    "var/log/wtmp",
    "var/log/lastlog",
    "run",
    "tmp",
    "proc",
    "sys",
    "dev",
)


class Root(NamedTuple):
    path: Path
    enter: list[str]  # the words that run a command where `path` is mounted
    changes: Path  # where its writes end up


@contextmanager
def overlay(images: Sequence[Path], work: Path, namespaces: Namespaces) -> Iterator[Root]:
    """Stack `images`, the lowest first, under a new upper directory."""
    if namespaces.refusal:
        raise NeedsPlainBuild(f"no user namespace: {namespaces.refusal}")
    if missing := [program for program in ("squashfuse", "nsenter") if not process.which(program)]:
        raise NeedsPlainBuild(f"{missing[0]} is not installed")
    directory = Path(tempfile.mkdtemp(prefix="overlay-", dir=work))
    for name in ("upper", "work", "root"):
        (directory / name).mkdir()
    try:  # without xattrs the mount succeeds, and removing a directory fails much later
        os.setxattr(directory / "work", "user.fatsqsh", b"")
    except OSError as error:
        raise NeedsPlainBuild(
            f"{work.parent} cannot hold an overlay's xattrs: {error.strerror}"
        ) from None
    lowers = [word for image in images for word in (_driver(image), str(image))]
    with process.spawn(
        [*namespaces.as_root, "/bin/sh", "-c", _MOUNT, "mount", directory, *lowers]
    ) as holder:
        for line in holder.lines():
            if line.startswith("mounted "):
                enter = [
                    "nsenter",
                    "--user",
                    "--mount",
                    "--preserve-credentials",
                    "--target",
                    line.split()[1],
                ]
                yield Root(directory / "root", enter, directory / "upper")
                return
            holder.record(line)
    raise NeedsPlainBuild(
        f"cannot mount the overlay: {' '.join(holder.tail[0].split()) if holder.tail else 'no reason'}"
    )


def _driver(image: Path) -> str:
    """squashfuse_ll is twice as fast. But only squashfuse can show other users' files as ours, to be changed."""
    with suppress(OSError, ImageError), Image(image) as opened:
        if opened.ids() == [0] and process.which("squashfuse_ll"):
            return "squashfuse_ll"
    return "squashfuse -o uid=0,gid=0,kernel_cache,entry_timeout=86400,attr_timeout=86400,negative_timeout=86400"


def unpacked(image: Path, work: Path, namespaces: Namespaces) -> Root:
    path = Path(tempfile.mkdtemp(prefix="unpacked-", dir=work)) / "root"
    mksquashfs.unpack(image, path)
    if namespaces.refusal:  # then nothing can read past a file's mode
        process.run(["chmod", "-R", "u+rX", path], Cause.FILESYSTEM, "chmod")
    return Root(path, namespaces.as_root, path)


@contextmanager
def without_traces(root: Root) -> Iterator[None]:
    """Afterwards, take out of the changes what starting containers put there."""
    absent = [root.changes / name for name in _TRACES if not os.path.lexists(root.changes / name)]
    yield
    for path in absent:
        with suppress(OSError):
            # A recipe may have made one of the parents a link, which would lead to the host.
            if path.parent.resolve() == path.parent and not path.is_symlink():
                path.rmdir() if path.is_dir() else path.unlink()
