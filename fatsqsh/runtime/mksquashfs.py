"""Packs and unpacks directories with squashfs-tools."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.support import allocation, context, process
from fatsqsh.support.units import MIB

_LEAST_MEGABYTES = 64
_MOST_MEGABYTES = 192  # more gains no speed
_NON_FATAL_ERRORS = 2  # an exit status of unsquashfs


def limits() -> list[str]:
    """Options without which mksquashfs takes every core of the node and a quarter of its memory."""
    quarter = allocation.memory() // 4 // MIB
    megabytes = max(_LEAST_MEGABYTES, min(_MOST_MEGABYTES, quarter))
    return ["-processors", str(allocation.cpus()), "-mem", f"{megabytes}M"]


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
    command += [*options, *limits()]
    command += ["-noappend", "-all-root", "-exit-on-error", "-no-progress", "-quiet"]
    if corrupts_sparse_files():
        command.append("-no-sparse")
    process.run(command, Cause.FILESYSTEM, f"packing into {output.parent}")


def unpack(image: Path, directory: Path) -> None:
    command = [process.require("unsquashfs"), "-no-progress", "-user-xattrs"]
    command += ["-processors", str(allocation.cpus()), "-d", str(directory), str(image)]
    if os.geteuid() == 0:
        # Root would restore the files' owners. But a container maps one user, who must own them
        # all. In a user namespace, root unpacks as an ordinary user does.
        command = ["unshare", "--user", *command]
    child = process.attempt(command)
    if child.process.returncode and not _only_devices_failed(child):
        advice = "if it is damaged, import or copy it again"
        raise child.failure(Cause.BASE, f"cannot unpack {image}; {advice}")


def _only_devices_failed(child: process.Child) -> bool:
    """An ordinary user cannot make device nodes, and no container needs the image's."""
    if child.process.returncode != _NON_FATAL_ERRORS:
        return False
    errors = [line for line in child.tail if re.search("(?i)fail|error|could not", line)]
    return all(re.search("(character|block) device", line) for line in errors)
