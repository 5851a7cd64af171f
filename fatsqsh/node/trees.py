"""An image as a tree on the node's disk, which an overlay takes in place of the mounted image."""

from __future__ import annotations

import fcntl
import mmap
import os
import stat
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import astuple

from fatsqsh.cache.entry import NewerFormat, file_id, read_stamp
from fatsqsh.cache.verify import compare_with_checksum
from fatsqsh.container import mksquashfs
from fatsqsh.core import tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import gid_on_host, modified, remove, remove_tree
from fatsqsh.core.request import LAYERED_FORMAT, digest
from fatsqsh.core.units import MIB, MINUTE
from fatsqsh.node.directory import NodeCache
from fatsqsh.node.items import Item
from fatsqsh.squashfs.copy import write_all
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import LAYOUT, PAGE, ImageError, page_aligned, read_superblock
from fatsqsh.squashfs.tree import (
    FILE,
    Node,
    directories_of,
    is_device,
    is_opaque,
    is_whiteout,
)

_READ = 8 * MIB
_RETRY_AFTER = 10 * MINUTE
_COST_OF_A_FILE = MIB // 128  # making a file takes about as long as unpacking this many bytes
SMALL = 16 * MIB  # so much effort takes a tenth of a second or so


class Damaged(Failure):
    """An image differs from its checksum, so mounting it is no way out."""


class Packed(NamedTuple):
    """An image on shared storage, as its superblock and its stamp describe it."""

    path: Path
    name: str  # of its tree, which differs between any two builds
    size: int
    effort: int  # of unpacking it, in bytes
    has_checksum: bool

    @classmethod
    def at(cls, path: Path) -> Packed:
        """Raises OSError or ImageError."""
        with open(path, "rb", buffering=0) as file:
            return cls.opened(path, file.fileno())

    @classmethod
    def opened(cls, path: Path, descriptor: int) -> Packed:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        status = os.fstat(descriptor)
        effort = status.st_size + read_superblock(descriptor).inode_count * _COST_OF_A_FILE
        with suppress(ImageError, NewerFormat):  # a user's own base may end in anything
            stamp = read_stamp(descriptor, LAYERED_FORMAT)
            if stamp.id and stamp.checksum:
                build = [stamp.id, *map(astuple, stamp.checksum)]
                return cls(path, _tree_name(build), status.st_size, effort, True)
        version = [os.path.realpath(path), file_id(status), status.st_ctime_ns]
        return cls(path, _tree_name(version), status.st_size, effort, False)


def _tree_name(build: object) -> str:
    """An overlay can copy up only files of the one group that the job's namespace maps."""
    return f"tree-{digest([build, gid_on_host()])}"


class Tree(NamedTuple):
    root: Path
    tables: Path  # the image without its files' contents, which says what paths it has
    lock: int  # a descriptor. Nothing evicts the tree while any process has it open


def hold_tree(node: NodeCache, image: Packed, locks: ExitStack) -> Tree | None:
    """The image's tree, if the node has a whole one. It is held until `locks` closes."""
    for item in node.items(image.name):
        if not item.is_sealed or (lock := item.lock(is_exclusive=False)) is None:
            continue
        if item.is_whole() and _tables_of(item).exists():
            locks.callback(os.close, lock)
            os.utime(item.path)
            return Tree(item.files, _tables_of(item), lock)
        item.unseal()
        os.close(lock)
    return None


def make_tree(node: NodeCache, image: Packed, before: Sequence[str] = ()) -> None:
    """Raises Busy, a Failure, an OSError or an ImageError. `before` wraps unsquashfs.

    The image is copied first, so shared storage sees one sequential read, and what is unpacked is
    what was checked. If this process is killed, the next one goes on with the copy.
    """
    is_small = image.effort <= SMALL
    with Image(image.path) as opened:
        if Packed.opened(image.path, opened.descriptor) != image:
            raise Failure(Cause.CHANGED, "it was replaced just now")
        top = read_tree(opened)
        size = _size_on_disk(top) + image.size - opened.superblock.inode_table
        with node.filling(image.name, size + image.size) as item:
            try:
                copy = item.path / "image.sqsh"
                _copy(image, opened.descriptor, copy, is_cached=is_small)
                _require_undamaged(image, copy)
                _keep_tables(copy, _tables_of(item))
                remove_tree(item.files)
                node.require_free(size, opened.superblock.inode_count)
                mksquashfs.unpack(copy, item.files, before)
                copy.unlink()
                _add_what_hides_lower_files(item.files, top)
                item = node.resized(item, size, is_written=True)
                change_times = item.change_times()
                _require_every_file(item.files, top)
                item.seal(change_times, outlasts_boot=not is_small)
                remove(_failure_of(node, image))
            except Exception:
                item.remove()
                raise


def remember_failure(node: NodeCache, image: Packed, reason: str) -> None:
    """Or every job would read the whole image from shared storage, only to fail again."""
    with suppress(OSError):
        path = _failure_of(node, image)
        path.touch(0o600)
        path.write_bytes(os.fsencode(reason))


def recent_failure(node: NodeCache, image: Packed) -> str:
    return _reason_in(_failure_of(node, image))


def recent_failures(node: NodeCache) -> list[str]:
    return list(filter(None, map(_reason_in, node.part.glob("*.failed"))))


def _failure_of(node: NodeCache, image: Packed) -> Path:
    return node.part / f"{image.name}.{node.budget}.failed"


def _reason_in(path: Path) -> str:
    with suppress(FileNotFoundError):
        if time.time() - modified(path) < _RETRY_AFTER:
            return os.fsdecode(path.read_bytes()) or "the disk is full"
    return ""


def _tables_of(item: Item) -> Path:
    return item.path / "tables.sqsh"


def _size_on_disk(top: Node) -> int:
    nodes = {node for _, directory in directories_of(top) for node in directory.children.values()}
    return (
        sum(page_aligned(node.size - node.sparse) if node.kind == FILE else PAGE for node in nodes)
        + PAGE
    )


def _copy(image: Packed, source: int, path: Path, is_cached: bool) -> None:
    if not is_cached:
        # Reading ahead takes what is in the page cache for what the job has read.
        with suppress(OSError):
            fcntl.fcntl(source, fcntl.F_SETFL, os.O_DIRECT)
    buffer = memoryview(mmap.mmap(-1, _READ))  # O_DIRECT needs one that is aligned
    with open(path, "ab", buffering=0) as copy:
        # Only a checksum can vouch for what an earlier process has copied.
        position = copy.tell() // _READ * _READ if image.has_checksum else 0
        copy.truncate(position)
        while position < image.size and (count := os.preadv(source, [buffer], position)):
            tasks.checkpoint()
            write_all(copy.fileno(), buffer[:count], position)
            position += count
    if position != image.size or Packed.at(image.path) != image:
        raise Failure(Cause.CHANGED, "it changed while it was copied")


def _require_undamaged(image: Packed, copy: Path) -> None:
    try:
        if image.has_checksum:
            compare_with_checksum(copy)
    except ImageError as error:
        raise Damaged(Cause.BASE, f"{image.path} is damaged: {error}") from None


def _keep_tables(copy: Path, path: Path) -> None:
    """A sparse file, in which the superblock and the tables have their usual places."""
    with Image(copy) as image, open(path, "wb") as tables:
        start = image.superblock.inode_table
        tables.write(image.read(0, LAYOUT.size))
        tables.seek(start)
        tables.write(image.read(start, image.superblock.bytes_used - start))


def _add_what_hides_lower_files(root: Path, top: Node) -> None:
    """unsquashfs makes no whiteout for an ordinary user, and an unpacked image may lack xattrs."""
    for path, directory in directories_of(top, os.fsencode(root)):
        whiteouts = [name for name, node in directory.children.items() if is_whiteout(node)]
        if not whiteouts and not is_opaque(directory):
            continue
        os.chmod(path, 0o700)
        if is_opaque(directory):
            os.setxattr(path, "user.overlay.opaque", b"y")
        for name in whiteouts:
            os.mknod(path + b"/" + name, stat.S_IFCHR)
        mksquashfs.restore_mode_and_time(directory, path)


def _require_every_file(root: Path, top: Node) -> None:
    """The files have old times, so a cleaner may have taken some while the rest were unpacked."""
    for path, directory in directories_of(top, os.fsencode(root)):
        with suppress(PermissionError):  # the mode of a directory may shut its owner out
            found = set(os.listdir(path))
            for name, node in directory.children.items():
                if name not in found and (is_whiteout(node) or not is_device(node)):
                    raise Failure(Cause.FILESYSTEM, f"{os.fsdecode(name)} was not unpacked")
