"""Turns an unfinished file into a published image. A reader sees a whole image or none."""

from __future__ import annotations

import errno
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.cache import checksum
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.directory import Cache, json_bytes
from fatsqsh.cache.entry import Entry, format_of, peek, stamp_bytes
from fatsqsh.cache.layout import Slot
from fatsqsh.cache.marks import mark
from fatsqsh.core import process, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, Superseded
from fatsqsh.core.files import remove, unique
from fatsqsh.core.manifest import Manifest, Part, Stamp
from fatsqsh.core.records import to_json
from fatsqsh.core.units import MIB
from fatsqsh.squashfs.copy import write_all
from fatsqsh.squashfs.superblock import ImageError, Superblock, page_aligned, read_superblock

_WORTH_A_SYNC = 32 * MIB
_NO_HARD_LINKS = (errno.EPERM, errno.EXDEV, errno.EOPNOTSUPP, errno.ENOSYS)


# A progressive layout, so that only a large image spreads over several servers.
_STRIPES = "-E 256M -c 1 -E 4G -c 4 -E -1 -c 16"
# What `lfs getstripe` prints where nobody chose a layout: zeros, or Lustre's own single stripe.
_NO_CHOICE = re.compile(
    r"stripe_count: (0 stripe_size: 0|1 stripe_size: (1048576|4194304))"
    r"( pattern: (0|raid0))? stripe_offset: -1"
)


class Staged(NamedTuple):
    path: Path
    descriptor: int
    claim: Claim

    def seal(self, slot: Slot, stamp: Stamp, hashed: Sequence[Part] = ()) -> None:
        """Check the squashfs's length, and append `stamp` with its name, id and checksum."""
        self.require_ours()
        superblock = self._checked_superblock()
        end = page_aligned(superblock.bytes_used)
        os.ftruncate(self.descriptor, end)
        parts = checksum.complete(self.descriptor, superblock, hashed)
        stamp = replace(stamp, format=format_of(slot), name=slot.name, id=unique(), checksum=parts)
        write_all(self.descriptor, stamp_bytes(stamp), end)

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Sync the file as it grows during the block, so that little is left for `publish`."""
        has_ended = threading.Event()

        def follow() -> None:
            synced = 0
            while not has_ended.wait(tasks.TICK):
                size = os.fstat(self.descriptor).st_size
                if size >= synced + _WORTH_A_SYNC:
                    os.fdatasync(self.descriptor)
                    synced = size

        with tasks.Task(follow) as follower:
            try:
                yield
            finally:
                has_ended.set()
            follower.result()  # the kernel reports a failed write only to the first sync

    def hash_packed(self) -> Sequence[Part]:
        """The checksum, for `seal`, of a squashfs that was packed straight into this file."""
        size = self._checked_superblock().bytes_used
        return checksum.hash_in_parallel(self.descriptor, 0, size)

    def require_ours(self) -> None:
        if not self.claim.is_held() or not self.path.exists():
            raise Superseded

    def _checked_superblock(self) -> Superblock:
        try:
            return read_superblock(self.descriptor)
        except ImageError as error:
            problem = f"a new image in {self.claim.cache.root} is not published, because {error}"
            advice = "check that file system's space and health"
            raise Failure(Cause.FILESYSTEM, f"{problem}; {advice}") from None


@contextmanager
def staging(claim: Claim) -> Iterator[Staged]:
    path = claim.cache.temporary(claim.name)
    descriptor = create_striped(claim.cache, path)
    try:
        yield Staged(path, descriptor, claim)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE) and not claim.is_held():
            raise Superseded from None
        if error.filename is None:  # a write through the descriptor
            error.filename = str(claim.cache.root)
        raise
    finally:
        remove(path)
        with suppress(OSError):
            os.close(descriptor)


def publish(staged: Staged, slot: Slot, replaces: Entry | None = None) -> Entry:
    """Publish a sealed file. The first publisher wins: only `replaces` or a damaged image goes."""
    cache = staged.claim.cache
    os.fchmod(staged.descriptor, cache.file_mode & 0o444)
    os.fsync(staged.descriptor)
    tasks.checkpoint()
    mark(cache, slot.name)
    # A successor removes our staged file before it builds. So if we are suspended after this
    # check, the link fails.
    staged.require_ours()
    current = peek(slot)
    if current and not (replaces and current.id == replaces.id):
        raise Superseded
    try:
        _put_in_place(staged, slot, replace=bool(current) or _is_damaged(slot))
    except (FileExistsError, FileNotFoundError):
        raise Superseded from None
    _sync_directory(slot.path.parent)
    entry = peek(slot)
    if not entry:
        raise Failure(
            Cause.FILESYSTEM,
            f"{slot.path} went missing as it was published; check the site's purge policy",
        )
    return entry


def publish_manifest(claim: Claim, entry: Entry, manifest: Manifest) -> None:
    """Publish the manifest of `entry`, if possible: an image works without one.

    The manifest is staged like the image, so that a builder which wakes up after a takeover cannot
    put its own manifest beside its successor's image.
    """
    cache = claim.cache
    slot = cache.slot(entry.stamp.name or claim.name)
    with suppress(OSError, Superseded), staging(claim) as staged:
        document = to_json(replace(manifest, format=format_of(slot)))
        write_all(staged.descriptor, json_bytes(document), 0)
        os.fsync(staged.descriptor)
        mark(cache, slot.name)
        if peek(slot) == entry._replace(below=()):
            os.rename(staged.path, cache.manifest(slot.name))


def _is_damaged(slot: Slot) -> bool:
    return os.path.lexists(slot.path) and not peek(slot)


def _put_in_place(staged: Staged, slot: Slot, replace: bool) -> None:
    cache = staged.claim.cache
    # A link fails if its name is taken, which lets the first publisher win. To replace an image we
    # link to a temporary name instead, and rename that.
    target = slot.path
    if replace:
        target = cache.temporary(staged.claim.name)
    try:
        cache.with_parent(target, lambda: os.link(staged.path, target))
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if replace:
            _hold(cache, slot, slot.path)  # the path is missing until the next rename
        cache.with_parent(slot.path, lambda: os.rename(staged.path, slot.path))
        return
    if replace:
        try:
            os.rename(target, slot.path)
        finally:
            remove(target)
    _hold(cache, slot, staged.path)


def _hold(cache: Cache, slot: Slot, file: Path) -> None:
    """Move an entry's file to held/, which keeps it for its jobs and pins once it is replaced."""
    if slot.path.parent == cache.root or slot.is_layered:
        held = cache.new_held_link(slot.name)
        with suppress(OSError):
            cache.with_parent(held, lambda: os.rename(file, held))


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)


def create_striped(cache: Cache, path: Path) -> int:
    """Create a file for writing, spread over several of Lustre's servers.

    Lustre fixes a file's layout as the file is created. A layout that an admin has chosen stays.
    """
    if process.which("lfs"):
        cache.mkdir(path.parent)
        if options := _layout_options(cache, path.parent):
            # On any other file system this fails, and makes no file or a plain one.
            process.capture(["lfs", "setstripe", *options, path])
            with suppress(FileNotFoundError):
                os.chmod(path, cache.file_mode)
                return cache.open(path, flags=0)
    return cache.open(path)


def _layout_options(cache: Cache, directory: Path) -> list[str]:
    """Empty if a new file in `directory` inherits the admin's layout."""
    inherited = _chosen_layout(directory)
    # A layout that is set on the cache does not reach the directories that it has already.
    if _chosen_layout(cache.root) not in ("", inherited):
        return [f"--copy={cache.root}"]
    return [] if inherited else _STRIPES.split()


def _chosen_layout(directory: Path) -> str:
    printed = process.capture(["lfs", "getstripe", "-d", "--raw", directory]).stdout
    layout = " ".join(printed.replace(str(directory), "").split())
    return "" if _NO_CHOICE.fullmatch(layout) else layout
