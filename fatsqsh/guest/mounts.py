"""Reads the mounts of a job's container, and keeps them in place during an install."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

from fatsqsh.guest import kernel
from fatsqsh.guest.errors import Cause, InstallError

# The name of the mounts that we make a part of the root: see overlays.py.
PART_OF_ROOT = "fatsqsh-root"


class Mounted(NamedTuple):
    """A line of /proc/self/mountinfo."""

    id: int
    point: Path
    origin: str  # the path that it shows, within its file system
    kind: str
    writable: bool

    @property
    def is_own_tmpfs(self) -> bool:
        """As Enroot mounts on /tmp and /run: it goes with the container."""
        return self.kind == "tmpfs" and self.origin == "/"


def is_within(path: Path, directory: Path) -> bool:
    return path == directory or directory in path.parents


def read_mounts() -> list[Mounted]:
    """All but the root's, the shallowest first. Of several at one path, the last is visible."""
    mounts = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = [_unescape(field) for field in line.split(" ")]
        number, _, _, origin, point, options = fields[:6]
        kind, name, _ = fields[-3:]
        if point != "/" and name != PART_OF_ROOT:
            mounts.append(Mounted(int(number), Path(point), origin, kind, options.startswith("rw")))
    return sorted(mounts, key=lambda mount: len(mount.point.parts))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def mount_holding(path: Path, mounts: Iterable[Mounted]) -> Mounted | None:
    """None for a path on the root itself."""
    real = Path(os.path.realpath(path))
    holder = None
    for mount in mounts:
        if is_within(real, mount.point):
            holder = mount
    return holder


def outermost(mounts: list[Mounted]) -> list[Mounted]:
    visible = {mount.point: mount for mount in mounts}
    return [mount for point, mount in visible.items() if visible.keys().isdisjoint(point.parents)]


def make_mount_point(path: Path, is_directory: bool) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_directory:
        path.mkdir()
    else:
        path.touch()


@contextmanager
def mounts_kept() -> Iterator[None]:
    """Afterwards, put back each mount that has gone or moved.

    A step may remove or rename a path that is a mount point only here, in the job's namespace.
    Linux then detaches the mount, or moves it along.
    """
    with ExitStack() as stack:
        for mount in outermost(read_mounts()):
            clone = None
            with suppress(OSError):  # it takes root and Linux 5.2, and is seldom needed
                clone = kernel.clone_mount(mount.point)
                stack.callback(os.close, clone)
            stack.callback(_put_back, mount, clone)
        yield


def _put_back(mount: Mounted, clone: int | None) -> None:
    places = [now.point for now in read_mounts() if now.id == mount.id]
    if places == [mount.point]:
        return
    message = f"the install removed or replaced {mount.point}; mount that somewhere else"
    if clone is None:
        raise InstallError(Cause.RUNTIME, message)
    try:
        for place in places:
            kernel.detach(place)
        point = Path(os.path.realpath(mount.point))
        make_mount_point(point, os.path.isdir(f"/proc/self/fd/{clone}"))
        kernel.attach_clone(clone, point)
    except OSError:
        raise InstallError(Cause.RUNTIME, message) from None
