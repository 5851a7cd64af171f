"""Packs and unpacks images and layers with squashfs-tools 4.3 or later."""

from __future__ import annotations

import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.core import allocation, context, process, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree
from fatsqsh.core.units import MIB
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import DIRECTORY, Node, directories_of, is_device, is_opaque, user_xattrs

_LEAST_MEMORY = 64 * MIB  # more gains no speed, unless the processors need it
_MOST_MEMORY = 1024 * MIB
_DEFAULT_BLOCK_SIZE = MIB // 8
_LARGEST_BLOCK_SIZE = MIB
# From 4.7 on, mksquashfs refuses to start with less than 44 blocks of memory for each processor,
# or 176 in all. It rounds its share down to whole megabytes, hence the margins.
_BLOCKS_PER_PROCESSOR = 48
_LEAST_BLOCKS = 192

_MOST_FILES_OF_ONE_SIZE = 2000
_NON_FATAL_STATUSES = (1, 2)  # of unsquashfs 4.4, and later, after a non-fatal error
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
    """Whether the installed mksquashfs is 4.7 to 4.7.4, which corrupt sparse files."""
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


def unpack(image: Path, directory: Path, before: Sequence[str] = ()) -> None:
    """`before` goes before the command, to lower its priority."""
    tree = None
    with suppress(ImageError, OSError), Image(image) as opened:
        tree = read_tree(opened)
    # If our reader cannot read the image, keep the modes and xattrs that unsquashfs sets.
    xattrs = "-no-xattrs" if tree else "-user-xattrs"
    command = [process.require("unsquashfs"), "-no-progress", xattrs]
    if tree and _stand_in_for_devices(directory, tree):
        command.append("-f")
    command += ["-processors", str(allocation.cpus()), "-d", str(directory), str(image)]
    if os.geteuid() == 0:
        # Root would restore the files' owners. But a container maps one user, who must own them
        # all. In a user namespace, root unpacks as an ordinary user does.
        command = ["unshare", "--user", *command]
    child = process.attempt([*before, *command])
    if not _has_unpacked(child):
        advice = "if it is damaged, import or copy it again"
        raise child.failure(Cause.BASE, f"cannot unpack {image}; {advice}")
    if tree:
        _restore_modes_and_xattrs(directory, tree)


def _stand_in_for_devices(top: Path, root: Node) -> bool:
    """Make an empty file for each device node. Returns whether there is any.

    unsquashfs skips a device, and then dies if that has another name to link to it. An overlay
    makes all its whiteouts as links to one device.
    """
    for path, directory in directories_of(root, os.fsencode(top)):
        for name in (name for name, node in directory.children.items() if is_device(node)):
            os.makedirs(path, exist_ok=True)
            Path(os.fsdecode(path), os.fsdecode(name)).touch()
    return top.exists()


def _has_unpacked(child: process.Child) -> bool:
    """Whether unsquashfs succeeded but for device nodes, which need root and are never used."""
    complaints = [line for line in child.tail if _COMPLAINT.search(line)]
    others = [line for line in complaints if not _DEVICE.search(line)]
    if child.process.returncode == 0:
        # unsquashfs 4.3 exits with 0 even if a write failed. Only lost xattrs are acceptable.
        return all("xattr" in line for line in others)
    has_summary = any(line.startswith("created ") for line in child.tail)
    return child.process.returncode in _NON_FATAL_STATUSES and has_summary and not others


def _restore_modes_and_xattrs(top: Path, root: Node) -> None:
    """For an ordinary user, unsquashfs drops setuid and setgid bits, and applies the umask.

    It also dies at an xattr of a file that its owner may not write.
    """
    directories = [(os.fsencode(top), root)]  # it grows as the loop goes
    for directory, parent in directories:
        tasks.checkpoint()
        os.chmod(directory, 0o700)
        _set_xattrs(directory, parent)
        with os.scandir(directory) as entries:
            for entry in entries:
                node = parent.children.get(entry.name)
                if node is None or entry.is_symlink():
                    continue
                if entry.is_dir():
                    directories.append((entry.path, node))
                elif is_device(node):
                    os.unlink(entry.path)  # it only stood in for one
                else:
                    _set_xattrs(entry.path, node)
                    os.chmod(entry.path, stat.S_IMODE(node.mode))
    # The innermost first, since a directory's own mode may shut us out of it.
    for directory, node in reversed(directories):
        restore_mode_and_time(node, directory)


def _set_xattrs(path: bytes, node: Node) -> None:
    for name, value in user_xattrs(node).items():
        os.chmod(path, 0o700)
        with suppress(OSError):  # the file system may have none
            os.setxattr(path, name, value)


def unpack_layer(layer: Path, root: Path) -> None:
    try:
        with Image(layer) as image:
            tree = read_tree(image)
    except ImageError as error:
        raise Failure(Cause.BASE, f"the layer {layer} is damaged: {error}") from None
    # Unpack beside the root and move the files in: unsquashfs could follow a symlink in the root.
    unpacked = root.with_name("layer")
    unpack(layer, unpacked)
    _move_in(tree, os.fsencode(unpacked), os.fsencode(root))
    remove_tree(unpacked)


def _move_in(top: Node, unpacked: bytes, root: bytes) -> None:
    merged = [(top, unpacked, root)]  # it grows as the loop goes
    for directory, source, target in merged:
        tasks.checkpoint()
        os.chmod(source, 0o700)
        os.chmod(target, 0o700)
        for name, node in directory.children.items():
            old = os.path.join(target, name)
            new = os.path.join(source, name)
            if node.kind == DIRECTORY and not is_opaque(node) and _is_directory(old):
                merged.append((node, new, old))
                continue
            _remove(old)
            if node.kind == DIRECTORY:
                os.chmod(new, 0o700)  # moving a directory writes to it
                os.rename(new, old)
                restore_mode_and_time(node, old)
            elif os.path.lexists(new):  # a whiteout is a device, and so was not unpacked
                os.rename(new, old)
    for directory, source, target in reversed(merged):
        _copy_xattrs(source, target)
        restore_mode_and_time(directory, target)


def _is_directory(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: bytes) -> None:
    if _is_directory(path):
        remove_tree(Path(os.fsdecode(path)))
    elif os.path.lexists(path):
        os.unlink(path)


def _copy_xattrs(source: bytes, target: bytes) -> None:
    with suppress(OSError):  # the file system may have none
        for name in os.listxattr(target):
            if name.startswith("user."):
                os.removexattr(target, name)
        for name in os.listxattr(source):
            if name.startswith("user.") and not name.startswith("user.overlay."):
                os.setxattr(target, name, os.getxattr(source, name))


def restore_mode_and_time(node: Node, path: bytes) -> None:
    os.chmod(path, stat.S_IMODE(node.mode))
    os.utime(path, (node.mtime, node.mtime))
