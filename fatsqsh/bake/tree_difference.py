"""The difference between two sets of an overlay's changes, which lie on the same images.

Stacked on the earlier set, the difference shows the same tree as the later set alone. Only the
times of equal files differ, since a layer cannot date a file anew without storing it. A file whose
earlier time could keep `make` or `ninja` from rebuilding is therefore stored again.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import allocation, tasks

_OPAQUE = "user.overlay.opaque"
_OF_THE_BUILDER = ("user.overlay.", "security.selinux")
_BUILD_RULES = ("Makefile", "makefile", "GNUmakefile", "build.ninja")
_WORTH_A_THREAD = 1 << 20  # bytes
_LARGEST_SOURCE = 1 << 18  # bytes. Larger files are products or data, and dear to store again
# These are sources at any size.
_FOR_A_COMPILER = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".h", ".hpp", ".cuh", ".inc", ".inl")


class File(NamedTuple):
    """A file, link, whiteout or directory among an overlay's changes."""

    signature: str  # a hash of its type, mode, content, xattrs and hard links
    size: int
    mtime: int
    is_directory: bool
    is_opaque: bool  # a directory that hides the one of its name below


FileList = dict[str, File]  # by their paths from the top, with each directory before its files


class CannotDiffer(Exception):
    """The earlier set hides a file of the images below, which the later set leaves visible."""


def list_files(top: Path) -> FileList:
    statuses = dict(_walk(top))
    names_of_inode = defaultdict(list)
    for name, status in statuses.items():
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            names_of_inode[status.st_ino].append(name)

    def describe(name: str) -> File:
        status = statuses[name]
        return _describe(f"{top}/{name}", status, sorted(names_of_inode.get(status.st_ino, ())))

    large = [name for name, status in statuses.items() if status.st_size > _WORTH_A_THREAD]
    large.sort(key=lambda name: -statuses[name].st_size)
    with ThreadPoolExecutor(allocation.cpus()) as pool:
        pending = {name: pool.submit(describe, name) for name in large}
        small = {name: describe(name) for name in statuses if name not in pending}
        return {name: small.get(name) or pending[name].result() for name in statuses}


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    directories = [""]  # it grows as the loop goes
    for directory in directories:
        tasks.checkpoint()
        for entry in list(os.scandir(top / directory)):
            yield directory + entry.name, entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                directories.append(f"{directory}{entry.name}/")


def _describe(path: str, status: os.stat_result, hard_links: list[str]) -> File:
    names = os.listxattr(path, follow_symlinks=False)
    xattrs = [
        (name, os.getxattr(path, name, follow_symlinks=False))
        for name in sorted(names)
        if not name.startswith(_OF_THE_BUILDER)
    ]
    is_file = stat.S_ISREG(status.st_mode)
    mode = stat.S_IFCHR if stat.S_ISCHR(status.st_mode) else status.st_mode
    signature = hashlib.sha256(ascii([mode, xattrs, hard_links]).encode())
    if is_file:
        with open(path, "rb", buffering=0) as file:
            while data := file.read(min(status.st_size + 1, _WORTH_A_THREAD)):
                signature.update(data)
    elif stat.S_ISLNK(status.st_mode):
        signature.update(os.fsencode(os.readlink(path)))
    return File(
        signature.hexdigest()[:32],
        status.st_size if is_file else 0,
        int(status.st_mtime),
        is_directory=stat.S_ISDIR(status.st_mode),
        is_opaque=_OPAQUE in names and os.getxattr(path, _OPAQUE) == b"y",
    )


def total_bytes(files: FileList) -> int:
    return sum(file.size for file in files.values())


def shared_bytes(files: FileList, earlier: FileList) -> int:
    return sum(files[name].size for name in _equal_files(files, earlier))


def changed_sources(files: FileList, earlier: FileList) -> set[str]:
    """The files that differ between the sets, and that a compiler may read."""
    return {
        name
        for name in files.keys() & earlier.keys()
        if files[name].signature != earlier[name].signature
        and _may_be_source(name, earlier[name])
        and not name.endswith((".py", ".pyc"))  # Python notices any change, also to an older time
    }


def _may_be_source(name: str, file: File) -> bool:
    return file.size <= _LARGEST_SOURCE or name.endswith(_FOR_A_COMPILER)


def _equal_files(files: FileList, earlier: FileList) -> set[str]:
    """Those that the earlier set can supply, with the times that they have there."""
    equal = {
        name
        for name, file in files.items()
        if not file.is_directory and name in earlier and earlier[name].signature == file.signature
    }
    # An installer gives its files times in no order, so those of packages cannot matter.
    dated = [name for name in files if "-packages/" not in name and not files[name].is_directory]
    # A large file is worth storing again only where there are rules that may compare its time.
    if not any(os.path.basename(name) in _BUILD_RULES for name in dated):
        dated = [name for name in dated if _may_be_source(name, files[name])]
    equal -= _touched(files, earlier, equal.intersection(dated))
    return equal - _out_of_order(files, earlier, dated, equal)


def _touched(files: FileList, earlier: FileList, equal: set[str]) -> set[str]:
    """The equal files that have a new time on purpose. A fresh clone gives every file one."""
    dated_anew = {name for name in equal if files[name].mtime != earlier[name].mtime}
    if len(dated_anew) <= len(equal) / 2:
        return dated_anew
    # An empty file may be a stamp, whose time is all that it says.
    return {name for name in dated_anew if not files[name].size}


def _out_of_order(
    files: FileList, earlier: FileList, names: list[str], equal: set[str]
) -> set[str]:
    """The equal files whose earlier times would let `make` take an old product for a fresh one.

    With those stored again, a file that is newer than another in the later set stays newer.
    """
    names = sorted(names, key=lambda one: files[one].mtime)
    groups = [(time, list(group)) for time, group in groupby(names, lambda one: files[one].mtime)]
    next_times = [*(time for time, _ in groups[1:]), 1 << 62]
    refused = set()
    latest = -1  # of the times that the stack shows for the files so far
    for (time, group), next_time in zip(groups, next_times, strict=False):
        shown = []
        for name in group:
            if name in equal and latest < earlier[name].mtime < next_time:
                shown.append(earlier[name].mtime)
            else:
                refused.add(name)
                shown.append(time)
        latest = max(shown)
    return refused


def write_difference(
    changes: Path, files: FileList, earlier: FileList, is_below: Callable[[str], bool], top: Path
) -> None:
    """Make the directory `top`. `is_below` tells whether the images below may have a path."""
    equal = _equal_files(files, earlier)
    # The directories in which a job sees the earlier commit's files through this one's. The value
    # says whether the earlier commit has hidden the files of the images below it there.
    merged = {"": False}
    stored = []
    for name, file in files.items():
        parent = os.path.dirname(name)
        old = earlier.get(name) if parent in merged else None
        if old and file.is_directory:
            is_over_images = not merged[parent] and file.is_opaque != _hides(old) and is_below(name)
            if is_over_images and not file.is_opaque:
                raise CannotDiffer
            if old.is_directory and not is_over_images:
                merged[name] = merged[parent] or old.is_opaque
                if old.signature == file.signature:
                    continue
        if old is None or name not in equal:
            stored.append(name)
    gone = [name for name in earlier if name not in files and os.path.dirname(name) in merged]
    if any(not merged[os.path.dirname(name)] and is_below(name) for name in gone):
        raise CannotDiffer
    stored += _other_names(changes, files, stored)
    _link_tree(changes, top, files, stored, gone, see_through=set(merged))


def _other_names(changes: Path, files: FileList, stored: list[str]) -> list[str]:
    """The stored files' remaining hard links, since a hard link holds only within one layer."""
    signatures = {files[name].signature for name in stored}
    alike = [name for name in files.keys() - stored if files[name].signature in signatures]
    inodes = {os.lstat(changes / name).st_ino for name in stored}
    return [name for name in alike if os.lstat(changes / name).st_ino in inodes]


def _hides(file: File) -> bool:
    return file.is_opaque or not file.is_directory


def _link_tree(
    changes: Path,
    top: Path,
    files: FileList,
    stored: list[str],
    gone: list[str],
    see_through: set[str],
) -> None:
    directories = {name for name in stored if files[name].is_directory}
    for name in [*stored, *gone]:
        while (name := os.path.dirname(name)) not in directories and name:
            directories.add(name)
    directories.add("")
    for name in sorted(directories):
        (top / name).mkdir()
    for name in stored:
        if not files[name].is_directory:
            os.link(changes / name, top / name, follow_symlinks=False)
    for name in gone:
        os.mknod(top / name, stat.S_IFCHR)  # a whiteout, which any user may make
    for name in sorted(directories, reverse=True):
        for xattr in os.listxattr(changes / name):
            if xattr.startswith("user.") and not (xattr == _OPAQUE and name in see_through):
                os.setxattr(top / name, xattr, os.getxattr(changes / name, xattr))
        status = (changes / name).stat()
        os.chmod(top / name, stat.S_IMODE(status.st_mode))
        os.utime(top / name, ns=(status.st_atime_ns, status.st_mtime_ns))
