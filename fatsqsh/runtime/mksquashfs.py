"""Packs and unpacks directories with squashfs-tools 4.3 or later."""

from __future__ import annotations

import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import Node
from fatsqsh.support import allocation, context, process, tasks
from fatsqsh.support.units import MIB

_LEAST_MEMORY = 64 * MIB  # more gains no speed, unless the processors need it
_MOST_MEMORY = 1024 * MIB
_DEFAULT_BLOCK_SIZE = MIB // 8
_LARGEST_BLOCK_SIZE = MIB
# From 4.7 on, mksquashfs refuses to start with less than 44 blocks of memory for each processor,
# or 176 in all. It rounds its share down to whole megabytes, hence the margins.
_BLOCKS_PER_PROCESSOR = 48
_LEAST_BLOCKS = 192

_MOST_FILES_OF_ONE_SIZE = 2000
_AFTER_ERRORS = (1, 2)  # how unsquashfs 4.4, and later ones, exit after an error that they survive
_COMPLAINT = re.compile(r"(?i)\b(fail(ed)?|error|could not)\b")
_DEVICE = re.compile("(character|block) device")


def limits(block_size: int = _LARGEST_BLOCK_SIZE) -> list[str]:
    """Options without which mksquashfs takes every core of the node and a quarter of its memory."""
    per_processor = _BLOCKS_PER_PROCESSOR * block_size
    memory = min(allocation.cpus() * per_processor, _MOST_MEMORY, allocation.memory() // 4)
    memory = max(memory, _LEAST_MEMORY, _LEAST_BLOCKS * block_size)
    processors = min(allocation.cpus(), memory // per_processor)
    return ["-processors", str(processors), "-mem", f"{memory // MIB}M"]


@context.once_per_call
def corrupts_sparse_files() -> bool:
    """Whether the installed mksquashfs is one of the releases with that bug."""
    output = process.capture(["mksquashfs", "-version"]).stdout
    match = re.search(r"version (\d+(?:\.\d+)*)", output)
    if not match:
        return False
    version = tuple(map(int, match[1].split(".")))
    return (4, 7) <= version <= (4, 7, 4)


def pack(
    directory: Path, output: Path, options: Sequence[str], as_root: Sequence[str] = ()
) -> None:
    """`as_root` goes before the command, to let it read files whatever their modes."""
    command = [*as_root, process.require("mksquashfs"), str(directory), str(output)]
    command += [*options, *limits(_block_size(options))]
    # Not -quiet, which 4.3 lacks.
    command += ["-noappend", "-all-root", "-exit-on-error", "-no-progress"]
    if corrupts_sparse_files():
        command.append("-no-sparse")
    if _has_many_files_of_one_size(directory):
        command.append("-no-duplicates")
    process.run(command, Cause.FILESYSTEM, f"packing into {output.parent}")


def _block_size(options: Sequence[str]) -> int:
    if "-b" not in options:
        return _DEFAULT_BLOCK_SIZE
    return int(options[options.index("-b") + 1])


def _has_many_files_of_one_size(directory: Path) -> bool:
    """To find duplicates, mksquashfs compares each file with every earlier one of its size."""
    sizes: Counter[int] = Counter()
    directories = [str(directory)]  # it grows as the loop goes
    for path in directories:
        tasks.checkpoint()
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    directories.append(entry.path)
                elif stat.S_ISREG(status.st_mode) and status.st_size:
                    sizes[status.st_size] += 1
    return max(sizes.values(), default=0) > _MOST_FILES_OF_ONE_SIZE


def unpack(image: Path, directory: Path) -> None:
    command = [process.require("unsquashfs"), "-no-progress", "-user-xattrs"]
    command += ["-processors", str(allocation.cpus()), "-d", str(directory), str(image)]
    if os.geteuid() == 0:
        # Root would restore the files' owners. But a container maps one user, who must own them
        # all. In a user namespace, root unpacks as an ordinary user does.
        command = ["unshare", "--user", *command]
    child = process.attempt(command)
    if not _has_unpacked(child):
        advice = "if it is damaged, import or copy it again"
        raise child.failure(Cause.BASE, f"cannot unpack {image}; {advice}")
    # unsquashfs may read what we cannot, and its modes are then the best that can be had.
    with suppress(ImageError), Image(image) as opened:
        _restore_modes(directory, read_tree(opened))


def _has_unpacked(child: process.Child) -> bool:
    """An ordinary user cannot make device nodes, and no container needs the image's."""
    complaints = [line for line in child.tail if _COMPLAINT.search(line)]
    others = [line for line in complaints if not _DEVICE.search(line)]
    if child.process.returncode == 0:
        # 4.3 exits with 0 even if it could not write a file. It is only xattrs that may be lost.
        return all("xattr" in line for line in others)
    has_summary = any(line.startswith("created ") for line in child.tail)
    return child.process.returncode in _AFTER_ERRORS and has_summary and not others


def _restore_modes(top: Path, root: Node) -> None:
    """For an ordinary user, unsquashfs drops setuid and setgid bits, and applies the umask."""
    directories = [(os.fsencode(top), root)]  # it grows as the loop goes
    for directory, parent in directories:
        tasks.checkpoint()
        os.chmod(directory, 0o700)
        with os.scandir(directory) as entries:
            for entry in entries:
                node = parent.children.get(entry.name)
                if node is None or entry.is_symlink():
                    continue
                if entry.is_dir():
                    directories.append((entry.path, node))
                else:
                    os.chmod(entry.path, stat.S_IMODE(node.mode))
    # The innermost first, since a directory's own mode may shut us out of it.
    for directory, node in reversed(directories):
        os.chmod(directory, stat.S_IMODE(node.mode))
