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
from fatsqsh.runtime.unpack_layer import unpack_layer
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.support import process
from fatsqsh.support.errors import NeedsPlainBuild

# Takes a directory, and then a driver and a path for each image. It mounts the overlay, prints its
# own id, and stays to hold the namespace that containers then join.
# Relative paths keep commas and colons out of the options. `volatile` keeps the unmount from
# syncing the whole file system.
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
chmod --reference="lower$count" upper || exit
options=lowerdir=$lower,upperdir=upper,workdir=work,userxattr,volatile
mount -t overlay -o "$options" overlay root || exit
echo "mounted $$"
wait
"""

# An image never changes, so the kernel may remember everything that it has read of one.
_CACHING = "kernel_cache,entry_timeout=86400,attr_timeout=86400,negative_timeout=86400"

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
def overlay(
    images: Sequence[Path], work: Path, namespaces: Namespaces, changes: Path | None = None
) -> Iterator[Root]:
    """Stack `images`, the lowest first. Writes go to `changes`, or to a new directory in `work`."""
    if namespaces.refusal:
        raise NeedsPlainBuild(f"no user namespace: {namespaces.refusal}")
    for program in ("squashfuse", "nsenter"):
        if not process.which(program):
            raise NeedsPlainBuild(f"{program} is not installed")
    directory = _overlay_directory(work)
    if changes:
        changes.mkdir(exist_ok=True)
        (directory / "upper").rmdir()
        (directory / "upper").symlink_to(changes)
    command = [*namespaces.as_root, "/bin/sh", "-c", _MOUNT, "mount", str(directory)]
    for image in images:
        command += [_driver(image), str(image)]
    with process.spawn(command) as holder:
        pid = _wait_until_mounted(holder)
        enter = ["nsenter", "--user", "--mount", "--preserve-credentials", "--target", pid]
        yield Root(directory / "root", enter, changes=directory / "upper")


def lower_view(root: Root, count: int) -> Path:
    """Where the lowest `count` images of an overlay can be read, by those who `enter` it."""
    directory = root.path.parent
    if count == 1:
        return directory / "lower1"
    (directory / "view").mkdir()
    lower = ":".join(f"lower{number}" for number in range(count, 0, -1))
    script = f'cd "$0" && mount -t overlay -o lowerdir={lower},userxattr overlay view'
    process.run([*root.enter, "/bin/sh", "-c", script, directory], Cause.RUNTIME, "mounting")
    return directory / "view"


def _overlay_directory(work: Path) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="overlay-", dir=work))
    for name in ("upper", "work", "root"):
        (directory / name).mkdir()
    # Without xattrs the mount would succeed, and removing a directory would fail much later.
    try:
        os.setxattr(directory / "work", "user.fatsqsh", b"")
    except OSError as error:
        reason = f"{work.parent} cannot hold an overlay's xattrs: {error.strerror}"
        raise NeedsPlainBuild(reason) from None
    return directory


def _wait_until_mounted(holder: process.Child) -> str:
    """The id of the process whose namespace has the mounts."""
    for line in holder.lines():
        if line.startswith("mounted "):
            return line.split()[1]
        holder.record(line)
    reason = "no reason"
    if holder.tail:
        reason = " ".join(holder.tail[0].split())
    raise NeedsPlainBuild(f"cannot mount the overlay: {reason}")


def _driver(image: Path) -> str:
    """The command that mounts `image`.

    squashfuse_ll is twice as fast. But a build can change only files that are root's, and only
    squashfuse can show other users' files as root's.
    """
    with suppress(OSError, ImageError), Image(image) as opened:
        if opened.ids() == [0] and process.which("squashfuse_ll"):
            return "squashfuse_ll"
    return f"squashfuse -o uid=0,gid=0,{_CACHING}"


def unpacked(images: Sequence[Path], work: Path, namespaces: Namespaces) -> Root:
    path = Path(tempfile.mkdtemp(prefix="unpacked-", dir=work)) / "root"
    mksquashfs.unpack(images[0], path)
    for layer in images[1:]:
        unpack_layer(layer, path)
    if namespaces.refusal:
        # Outside a user namespace we are not root, and could not pack a file of mode 000.
        process.run(["chmod", "-R", "u+rX", path], Cause.FILESYSTEM, "chmod")
    return Root(path, enter=namespaces.as_root, changes=path)


@contextmanager
def without_traces(root: Root) -> Iterator[None]:
    """Afterwards, take out of the changes what starting containers put there."""
    traces = [root.changes / name for name in _TRACES]
    absent = [path for path in traces if not os.path.lexists(path)]
    yield
    for path in absent:
        with suppress(OSError):
            _remove_trace(path)


def _remove_trace(path: Path) -> None:
    # A recipe may have made the path or one of its parents a link, which would lead to the host.
    if path.parent.resolve() != path.parent or path.is_symlink():
        return
    if path.is_dir():
        path.rmdir()
    else:
        path.unlink()
