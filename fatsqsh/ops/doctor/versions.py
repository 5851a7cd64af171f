"""Whether the programs that we run are installed, and whether they and Linux are new enough."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from fatsqsh.model.request import RuntimeName
from fatsqsh.ops.doctor.finding import SLOW, Finding, State
from fatsqsh.runtime import mksquashfs
from fatsqsh.support import context, process

_NO_IMPORT = "registry images cannot be imported"
_NO_PLAIN_BUILD = "there is no plain build to fall back on"
_STRAY_DAEMONS = "a daemon that a recipe starts may outlive the build"

_OLDEST_LINUX = "3.10"  # Enroot's own lowest
_LINUX_FOR_OVERLAYS = "5.11"  # the first to mount one in a user namespace, with `userxattr`


class Program(NamedTuple):
    name: str
    version_option: str
    package: str
    oldest: str = "0"
    loss: str = ""  # what goes wrong without it. Empty if nothing can be built at all
    only_for: RuntimeName | None = None


MKSQUASHFS = Program("mksquashfs", "-version", "squashfs-tools", "4.3")  # for -mem
_PROGRAMS = (
    Program("enroot", "version", "enroot", "3.4", only_for=RuntimeName.ENROOT),
    # For --ro-bind-try.
    Program("bwrap", "--version", "bubblewrap", "0.3.1", only_for=RuntimeName.BWRAP),
    MKSQUASHFS,
    Program("unsquashfs", "-version", "squashfs-tools", "4.3", _NO_PLAIN_BUILD),
    Program("squashfuse", "--help", "squashfuse", "0.1.101", SLOW),  # for zstd
    Program("nsenter", "--version", "util-linux", "2.26", SLOW),  # for --preserve-credentials
    Program("unshare", "--version", "util-linux", "2.32", _STRAY_DAEMONS),  # for --kill-child
    Program("skopeo", "--version", "skopeo", loss=_NO_IMPORT, only_for=RuntimeName.BWRAP),
    Program("umoci", "--version", "umoci", loss=_NO_IMPORT, only_for=RuntimeName.BWRAP),
)


def examine(runtime: RuntimeName) -> Iterator[Finding]:
    for program in _PROGRAMS:
        if program.only_for in (None, runtime):
            yield examine_program(program)
    yield examine_linux(os.uname().release)


def examine_program(program: Program) -> Finding:
    if not process.which(program.name):
        return _unusable(program, "not installed", f"install {program.package}")
    env = {**context.environ(), **process.clean_environment()}
    output = process.capture([program.name, program.version_option], env)
    version = _version_in(output.stdout + output.stderr)
    fix = f"upgrade {program.package}"
    if _is_older(version, program.oldest):
        return _unusable(program, f"{version} is too old", f"{fix} to {program.oldest} or later")
    if program is MKSQUASHFS and mksquashfs.corrupts_sparse_files():
        detail = "4.7 to 4.7.4 corrupt sparse files, so holes are stored"
        return Finding(program.name, State.WARNING, detail, fix)
    if program is MKSQUASHFS and _is_older(version, "4.4"):
        detail = f"{version} cannot build on a base that is compressed with zstd"
        return Finding(program.name, State.WARNING, detail, f"{fix} to 4.4 or later")
    return Finding(program.name, State.OK, version or "installed")


def examine_linux(release: str) -> Finding:
    version = _version_in(release)
    if _is_older(version, _OLDEST_LINUX):
        fix = f"upgrade Linux to {_OLDEST_LINUX} or later"
        return Finding("Linux", State.FAILURE, f"{version} is too old", fix)
    if _is_older(version, _LINUX_FOR_OVERLAYS):
        detail = f"{version}: unless its vendor has added overlays for ordinary users, {SLOW}"
        fix = f"if the overlay check warns too, upgrade Linux to {_LINUX_FOR_OVERLAYS} or later"
        return Finding("Linux", State.WARNING, detail, fix)
    return Finding("Linux", State.OK, release)


def _unusable(program: Program, problem: str, fix: str) -> Finding:
    if program.loss:
        return Finding(program.name, State.WARNING, f"{problem}, so {program.loss}", fix)
    return Finding(program.name, State.FAILURE, f"{problem}, so nothing can be built", fix)


def _version_in(text: str) -> str:
    match = re.search(r"\d+(\.\d+)+", text)
    if not match:
        return ""
    return match[0]


def _is_older(version: str, than: str) -> bool:
    """A program that names no version gets the benefit of the doubt."""
    return bool(version) and _numbers(version) < _numbers(than)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]
