"""Packs and unpacks directories with squashfs-tools."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.support import allocation, process
from fatsqsh.support.units import MIB


def limits() -> list[str]:
    """mksquashfs would take every core of the node and a quarter of its memory. More than this gains no speed."""
    megabytes = max(64, min(192, allocation.memory() // 4 // MIB))
    return ["-processors", str(allocation.cpus()), "-mem", f"{megabytes}M"]


@cache
def corrupts_sparse_files() -> bool:
    match = re.search(
        r"version (\d+(?:\.\d+)*)", process.capture(["mksquashfs", "-version"]).stdout
    )
    return match is not None and (4, 7) <= tuple(map(int, match[1].split("."))) <= (4, 7, 4)


def pack(
    directory: Path, output: Path, options: Sequence[str], as_root: Sequence[str] = ()
) -> None:
    command = [
        *as_root,
        process.require("mksquashfs"),
        str(directory),
        str(output),
        *options,
        *limits(),
    ]
    command += ["-noappend", "-all-root", "-exit-on-error", "-no-progress", "-quiet"]
    if corrupts_sparse_files():
        command.append("-no-sparse")
    process.run(command, Cause.FILESYSTEM, f"packing into {output.parent}")


def unpack(image: Path, directory: Path) -> None:
    """As an ordinary user would, even for root: a container maps one user, who must own every file."""
    as_user = ["unshare", "--user"] if os.geteuid() == 0 else []
    options = ["-no-progress", "-user-xattrs", "-processors", str(allocation.cpus())]
    child = process.attempt(
        [*as_user, process.require("unsquashfs"), *options, "-d", directory, image]
    )
    # Device nodes cannot be made and are not wanted. They end in status 2, which stands for errors that were not fatal.
    devices = re.compile(r"(character|block) device")
    others = [
        line
        for line in child.tail
        if re.search("(?i)fail|error|could not", line) and not devices.search(line)
    ]
    if child.process.returncode not in (0, 2) or (child.process.returncode and others):
        raise child.failure(
            Cause.BASE, f"cannot unpack {image}; if it is damaged, import or copy it again"
        )
