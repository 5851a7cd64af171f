"""A writable root for containers: an overlay on mounted images, or an unpacked image."""

from __future__ import annotations

import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from fatsqsh.container import mksquashfs
from fatsqsh.container.mksquashfs import unpack_layer
from fatsqsh.container.runtime import Container, Launch, Namespaces, Runtime, helper_program
from fatsqsh.core import context, kernel, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.files import mount_points_under, unique
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import ImageError

T = TypeVar("T")

# The newer system call, which util-linux uses from 2.39 on, takes at most 256 bytes of `lowerdir`.
_MOUNT_OVERLAY = "LIBMOUNT_FORCE_MOUNT2=always mount -t overlay"
# An image never changes, so the kernel may remember everything that it has read of one.
_CACHING = "kernel_cache,entry_timeout=86400,attr_timeout=86400,negative_timeout=86400"
_UNMOUNTED = 0x2000  # inotify's IN_UNMOUNT

# For a caller that is in a container's namespaces, and has the right to mount there.
ALREADY_INSIDE = Namespaces(as_root=[], own_pids=[], refusal="")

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
    enter: list[str]  # a command prefix that enters the namespace where `path` is mounted
    changes: Path  # where its writes end up
    work: Path  # scratch space for the containers that start on it
    drivers: Sequence[str] = ()  # the ids of the processes that serve its images
    earlier_commit: Path | None = None  # where that image is mounted, outside the root
    lock_keeper: str = ""  # the id of the process that holds the locks of its trees

    @property
    def last_process(self) -> str:
        """The id of a process that ends when the overlay's last mount has gone."""
        return self.lock_keeper or self.drivers[0]

    def launch(self, runtime: Runtime, container: Container, before: Sequence[str] = ()) -> Launch:
        """The command that starts a container on this root. `before` wraps the runtime."""
        private = Path(tempfile.mkdtemp(prefix="runtime-", dir=self.work))
        launch = runtime.launch(self.path, container, private)
        return launch._replace(command=[*self.enter, *before, *launch.command])

    def call(self, function: Callable[..., T], *arguments: object, is_confined: bool = True) -> T:
        """Call a function of ours as this root's owner, in a process of its own.

        If it is confined, the root is its `/`. Raises its OSError or ValueError.
        """
        search_path = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
        file = self.work / f"call-{unique()}"
        file.write_bytes(pickle.dumps(search_path) + pickle.dumps((function, arguments)))
        command = [*self.enter, *helper_program("call_function.py"), str(file)]
        if is_confined:
            command.append(str(self.path))
        process.run(command, Cause.RUNTIME, "working on the image's files")
        self.require_mounted()
        outcome: T | Exception = pickle.loads(file.read_bytes())
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @property
    def is_mounted(self) -> bool:
        try:  # a command line is empty once its process has ended
            return all(Path("/proc", pid, "cmdline").read_bytes() for pid in self.drivers)
        except OSError:
            return False

    def require_mounted(self) -> None:
        if not self.is_mounted:
            advice = "it may have been killed for lack of memory"
            raise Failure(Cause.RUNTIME, f"squashfuse ended while its image was in use; {advice}")


@contextmanager
def overlay(
    images: Sequence[Path],
    work: Path,
    namespaces: Namespaces,
    earlier_commit: Path | None = None,
    stays_mounted: bool = False,
    locks: Sequence[int] = (),
) -> Iterator[Root]:
    """Stack `images`, the lowest first. Writes go to a new place in `work`.

    An image may be a directory. The descriptors in `locks` stay open while the mount lasts.

    With no words in `namespaces.as_root`, it mounts in the caller's own namespace, for its user.
    There, `stays_mounted` lets a clone of the root's mount outlast the block and this process.
    """
    if namespaces.refusal:
        raise CannotMount(f"no user namespace: {namespaces.refusal}")
    _require("nsenter")
    directory = _overlay_directory(work)
    owner = (0, 0) if namespaces.as_root else (os.geteuid(), os.getegid())
    command = [
        *namespaces.as_root,
        *helper_program("mount_stack.py"),
        str(directory),
        str(len(images)),
    ]
    # The block's end kills a process group. A driver outside it ends with its last mount.
    prefix = "setsid " if stays_mounted else ""
    for image in filter(None, [*images, earlier_commit]):
        command += ["" if image.is_dir() else prefix + _driver(image, owner), str(image)]
    with ExitStack() as held:
        if stays_mounted:
            held.callback(_unmount_all, directory)
        holder = held.enter_context(process.spawn(command))
        pid, *drivers = _wait_until_mounted(holder)
        enter = ["nsenter", "--user", "--mount", "--preserve-credentials", "--target", pid]
        earlier_commit = earlier_commit and directory / str(len(images) + 1)
        root = Root(directory / "root", enter, directory / "upper", work, drivers, earlier_commit)
        if locks:
            seen_from_here = f"/proc/{pid}/root{root.path}" if namespaces.as_root else root.path
            root = root._replace(lock_keeper=_keep_until_unmounted(locks, str(seen_from_here)))
        yield root


def _require(program: str) -> None:
    if not process.which(program):
        raise CannotMount(f"{program} is not installed")


def _keep_until_unmounted(locks: Sequence[int], point: str) -> str:
    """Start a process that has the descriptors open until the last mount of a file system goes.

    A job may outlive every Python of ours. So this is `dd`, which waits for one event of inotify.
    """
    try:
        with open(kernel.new_inotify(), "rb", buffering=0) as events:
            kernel.watch(events.fileno(), point, _UNMOUNTED)
            return process.start_detached(["dd", "count=1"], keeping=locks, source=events.fileno())
    except OSError as error:
        raise CannotMount(f"cannot watch the overlay: {error}") from None


def _unmount_all(directory: Path) -> None:
    for point in mount_points_under(directory):
        kernel.detach(point)


def lower_view(root: Root, count: int) -> Path:
    """A read-only view of an overlay's lowest `count` images, visible under `root.enter`."""
    directory = root.path.parent
    if count == 1:
        return directory / "1"
    (directory / "view").mkdir()
    lower = ":".join(str(number) for number in range(count, 0, -1))
    script = f'cd "$0" && {_MOUNT_OVERLAY} -o lowerdir={lower},userxattr overlay view'
    process.run([*root.enter, "/bin/sh", "-c", script, directory], Cause.RUNTIME, "mounting")
    return directory / "view"


def _overlay_directory(work: Path) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="overlay-", dir=work))
    for name in ("root", "upper", "work"):
        (directory / name).mkdir()
    # Without xattrs the mount would succeed, and removing a directory would fail much later.
    try:
        os.setxattr(directory / "work", "user.fatsqsh", b"")
    except OSError as error:
        reason = f"{work.parent} cannot hold an overlay's xattrs: {error.strerror}"
        raise CannotMount(reason) from None
    return directory


def _wait_until_mounted(holder: process.Child) -> list[str]:
    """The id of the process whose namespace has the mounts, and then those of the drivers."""
    for line in holder.lines():
        if line.startswith("mounted "):
            return line.split()[1:]
        holder.record(line)
    reason = "no reason"
    if holder.tail:
        reason = " ".join(holder.tail[0].split())
    raise CannotMount(f"cannot mount the overlay: {reason}")


def _driver(image: Path, owner: tuple[int, int]) -> str:
    """The command that mounts `image` with all of its files as the `owner`'s, who may change them.

    squashfuse_ll is twice as fast as squashfuse, but takes uid= and gid= only from 0.2.0 on, and
    ignores either if it is 0.
    """
    _require("squashfuse")
    ids = "uid={},gid={}".format(*owner)
    if process.which("squashfuse_ll"):
        with suppress(OSError, ImageError), Image(image) as opened:
            if owner == (0, 0) and opened.ids() == [0]:
                return "squashfuse_ll"
        if 0 not in owner and _squashfuse_ll_takes_ids():
            return f"squashfuse_ll -o {ids}"
    return f"squashfuse -o {ids},{_CACHING}"


@context.once_per_call
def _squashfuse_ll_takes_ids() -> bool:
    usage = process.capture(["squashfuse_ll", "--help"])
    version = re.search(r"squashfuse (\d+)\.(\d+)", usage.stdout + usage.stderr)
    return version is not None and (int(version[1]), int(version[2])) >= (0, 2)


def unpacked(images: Sequence[Path], work: Path, namespaces: Namespaces) -> Root:
    path = Path(tempfile.mkdtemp(prefix="unpacked-", dir=work)) / "root"
    mksquashfs.unpack(images[0], path)
    for layer in images[1:]:
        unpack_layer(layer, path)
    if namespaces.refusal:
        # Outside a user namespace we are not root, and could not pack a file of mode 000.
        process.run(["chmod", "-R", "u+rX", path], Cause.FILESYSTEM, "chmod")
    return Root(path, enter=namespaces.as_root, changes=path, work=work)


@contextmanager
def without_traces(root: Root) -> Iterator[None]:
    """After the block, remove the files and mount points that starting a container added."""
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
