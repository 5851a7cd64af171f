"""Turns a stub's directory into an ordinary container, which needs neither cache nor hook."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fatsqsh.container import mksquashfs
from fatsqsh.container.roots import ALREADY_INSIDE, unpacked
from fatsqsh.core import process
from fatsqsh.core.causes import Cause
from fatsqsh.core.files import remove_tree
from fatsqsh.export.stubs import STUB_DIRECTORY, STUB_RECORD

CHANGES = f"{STUB_DIRECTORY}/upper"  # what a job wrote while the stub's entry was mounted


def unpack_stub(root: Path, images: Sequence[Path]) -> None:
    """Of several steps that start the container at once, one unpacks and the others wait."""
    stub = root / STUB_DIRECTORY
    with open(root / STUB_RECORD, "r+b") as record:
        with _without_enroots_lock(root):
            fcntl.flock(record, fcntl.LOCK_EX)
            if not stub.exists():
                return
            tree = _unpack_with_changes(root, images)
        for source in tree.iterdir():
            target = root / source.name
            if target.is_dir() and not target.is_symlink():
                remove_tree(target)
            if not os.path.lexists(target):  # Enroot's lock, for one, must stay the same file
                source.rename(target)
        (root / STUB_RECORD).unlink()  # from here on, the hook leaves this container alone
        remove_tree(stub)


def _unpack_with_changes(root: Path, images: Sequence[Path]) -> Path:
    work = root / STUB_DIRECTORY / "unpacking"
    remove_tree(work)  # a step may have been cancelled here
    work.mkdir()
    if (root / CHANGES).exists():
        uncompressed = ["-noI", "-noD", "-noF"]
        mksquashfs.pack((root / CHANGES).resolve(), work / "changes.sqsh", uncompressed)
        images = [*images, work / "changes.sqsh"]
    tree = unpacked(images, work, ALREADY_INSIDE).path
    # As `enroot create` does, or the owner could neither export nor change some files of Red Hat's.
    directories = ["-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", "+"]
    files = ["-type", "f", "!", "-perm", "-400", "-exec", "chmod", "u+r", "{}", "+"]
    process.run(["find", tree, *directories, "-o", *files], Cause.FILESYSTEM, "chmod")
    return tree


@contextmanager
def _without_enroots_lock(root: Path) -> Iterator[None]:
    """Enroot runs hooks under a lock, and fails another start that waits 30 seconds for it."""
    inherited = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed already
            if os.path.samestat(os.fstat(descriptor), os.stat(root / ".lock")):
                inherited.append(descriptor)
    for descriptor in inherited:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    yield
    for descriptor in inherited:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
