"""`doctor`'s checks of this node: its programs, namespaces, FUSE and overlays."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from fatsqsh.container import mksquashfs
from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.roots import overlay
from fatsqsh.container.runtime import Namespaces, Runtime, probe_namespaces
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import context, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, NotInstalled
from fatsqsh.core.files import file_system, is_local, mounts
from fatsqsh.core.request import RuntimeName, Settings
from fatsqsh.core.units import GIB, show_size
from fatsqsh.node.directory import NodeCache
from fatsqsh.node.trees import recent_failures

SLOW = "builds unpack the base, which is slow"
ROOM = 50 * GIB  # for one image from a large base, with a margin
_MIN_FREE_BYTES = GIB // 10

OVERLAY = "overlay"  # the name of the check that mounts an image

_NO_IMPORT = "registry images cannot be imported"
_NO_PLAIN_BUILD = "there is no plain build to fall back on"
_STRAY_DAEMONS = "a daemon that a recipe starts may outlive the build"

_DISKS = ("ext4", "xfs", "btrfs")
_IN_MEMORY = ("tmpfs", "ramfs")

_OLDEST_LINUX = "3.10"  # the oldest that Enroot supports
_LINUX_FOR_OVERLAYS = "5.11"  # the first with overlays in a user namespace (`userxattr`)


class CheckState(StrEnum):
    OK = "ok"
    WARNING = "warning"  # builds are slower, or less is shared
    FAILURE = "failure"  # no build can work


class Finding(NamedTuple):
    check: str
    state: CheckState
    detail: str
    fix: str = ""


def room(check: str, free: int, fix: str) -> Finding:
    detail = f"{show_size(free)} free"
    if free >= ROOM:
        return Finding(check, CheckState.OK, detail)
    if free >= _MIN_FREE_BYTES:
        return Finding(check, CheckState.WARNING, detail, fix)
    return Finding(check, CheckState.FAILURE, detail, fix)


class _Restriction(NamedTuple):
    """A setting under /proc/sys, and the value with which it forbids user namespaces."""

    setting: str
    value: str
    fix: str


# Where several apply, the first is reported.
_RESTRICTIONS = (
    _Restriction("user/max_user_namespaces", "0", "sysctl -w user.max_user_namespaces=65536"),
    _Restriction(
        "kernel/unprivileged_userns_clone", "0", "sysctl -w kernel.unprivileged_userns_clone=1"
    ),
    _Restriction(
        "kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor restricts them: install Enroot's AppArmor profile",
    ),
)


def examine_node(settings: Settings) -> Iterator[Finding]:
    try:
        runtime = choose_runtime(settings.runtime)
    except NotInstalled as missing:
        yield Finding("runtime", CheckState.FAILURE, missing.problem, missing.fix)
        yield examine_program(MKSQUASHFS)
        return
    yield from _examine_versions(runtime.name)
    namespaces = probe_namespaces(runtime)
    yield _examine_namespaces(runtime, namespaces)
    yield _examine_fuse()
    yield _examine_node_cache(settings)
    try:
        with work_directory(settings.work_dir) as work:
            yield _examine_work_directory(work.parent, settings.work_dir)
            free = shutil.disk_usage(work).free
            yield room("work space", free, "set --work-dir to a larger local disk")
            yield _examine_overlay(work, namespaces)
    except (Failure, OSError) as error:
        fix = "set --work-dir to a local disk that you can write"
        yield Finding("work directory", CheckState.FAILURE, str(error), fix)


def _examine_namespaces(runtime: Runtime, namespaces: Namespaces) -> Finding:
    check = "user namespaces"
    if not namespaces.refusal:
        return Finding(check, CheckState.OK, f"allowed to {namespaces.as_root[0]}")
    fix = _namespace_fix()
    if runtime.name == RuntimeName.BWRAP and _bwrap_starts():
        return Finding(check, CheckState.WARNING, f"{namespaces.refusal}; so {SLOW}", fix)
    return Finding(
        check, CheckState.FAILURE, f"{namespaces.refusal}; so no container can start", fix
    )


def _namespace_fix() -> str:
    for restriction in _RESTRICTIONS:
        with suppress(OSError):
            if Path("/proc/sys", restriction.setting).read_text().strip() == restriction.value:
                return restriction.fix
    return "allow user namespaces to ordinary users on this node"


def _bwrap_starts() -> bool:
    """AppArmor may allow user namespaces to bwrap, though not to unshare."""
    trial = process.capture(["bwrap", "--unshare-user", "--bind", "/", "/", "true"])
    return trial.returncode == 0


def _examine_fuse() -> Finding:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        fix = "as root: modprobe fuse; chmod 666 /dev/fuse"
        return Finding("FUSE", CheckState.WARNING, f"/dev/fuse: {error.strerror}, so {SLOW}", fix)
    return Finding("FUSE", CheckState.OK, "/dev/fuse opens")


def _examine_work_directory(chosen: Path, wanted: str | None) -> Finding:
    check = "work directory"
    fix = "set --work-dir to a local disk that you can write and run programs from"
    if wanted and chosen != Path(wanted).resolve():
        return Finding(check, CheckState.WARNING, f"{wanted} cannot be used, so {chosen} is", fix)
    kind, _ = file_system(chosen)
    if not is_local(chosen) or kind == "tmpfs":
        return Finding(
            check, CheckState.WARNING, f"{chosen} is on {kind}, not on a local disk", fix
        )
    return Finding(check, CheckState.OK, f"{chosen} ({kind})")


def _examine_node_cache(settings: Settings) -> Finding:
    check = "node cache"
    place = _largest_local_disk() / "fatsqsh"
    fix = f'as root: install -d -m 1777 {place}; then set node-cache = "{place}"'
    if not settings.has_node_cache:
        detail = "none, so every job reads its image from the cache"
        return Finding(check, CheckState.OK, detail, fix)
    try:
        node = NodeCache.of(settings)
    except (Failure, OSError) as error:
        return Finding(check, CheckState.WARNING, f"{error}, so it is not used", fix)
    kind, _ = file_system(node.top)
    detail = f"{node.top} ({kind}) holds {show_size(node.size())} of {show_size(node.budget)}"
    if reasons := recent_failures(node):
        detail += f"; an image was not kept: {reasons[0]}"
        return Finding(check, CheckState.WARNING, detail, "raise node-cache-size, or free the disk")
    if kind in _IN_MEMORY:
        return Finding(check, CheckState.WARNING, f"{detail}, in the jobs' memory", fix)
    return Finding(check, CheckState.OK, detail)


def _largest_local_disk() -> Path:
    """Where the one with the most free space is mounted. For the root's, that is /var/cache."""
    free = {}
    for mount in mounts():
        if mount.kind in _DISKS and "rw" in mount.options and "noexec" not in mount.options:
            with suppress(OSError):
                if mount.point.is_dir():
                    free[mount.point] = shutil.disk_usage(mount.point).free
    best = max(free, key=free.__getitem__, default=Path("/"))
    return Path("/var/cache") if best == Path("/") else best


def _examine_overlay(work: Path, namespaces: Namespaces) -> Finding:
    """Mounts an overlay and replaces a directory of the image, which needs overlay xattrs."""
    tree = work / "tree"
    image = work / "trial.sqsh"
    (tree / "directory/inner").mkdir(parents=True)
    try:
        mksquashfs.pack(tree, image, options=[])
        with overlay([image], work, namespaces) as root:
            replace = ["sh", "-c", 'rm -r "$0" && mkdir "$0"', str(root.path / "directory")]
            process.run([*root.enter, *replace], Cause.RUNTIME, "replacing a directory")
    except Failure as failure:
        needs = "Linux 5.11, and a --work-dir on ext4, XFS or Btrfs"
        fix = f"fix the findings above; it also needs {needs}"
        return Finding(OVERLAY, CheckState.WARNING, f"{failure}; so {SLOW}", fix)
    return Finding(OVERLAY, CheckState.OK, "mounted over a squashfs, and changed")


class Program(NamedTuple):
    name: str
    version_option: str
    package: str
    oldest: str = "0"
    loss: str = ""  # the effect of lacking the program. Empty if nothing can be built then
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


def _examine_versions(runtime: RuntimeName) -> Iterator[Finding]:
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
        return Finding(program.name, CheckState.WARNING, detail, fix)
    if program is MKSQUASHFS and _is_older(version, "4.4"):
        detail = f"{version} cannot build on a base that is compressed with zstd"
        return Finding(program.name, CheckState.WARNING, detail, f"{fix} to 4.4 or later")
    return Finding(program.name, CheckState.OK, version or "installed")


def examine_linux(release: str) -> Finding:
    version = _version_in(release)
    if _is_older(version, _OLDEST_LINUX):
        fix = f"upgrade Linux to {_OLDEST_LINUX} or later"
        return Finding("Linux", CheckState.FAILURE, f"{version} is too old", fix)
    if _is_older(version, _LINUX_FOR_OVERLAYS):
        detail = f"{version}: unless its vendor has added overlays for ordinary users, {SLOW}"
        fix = f"if the overlay check warns too, upgrade Linux to {_LINUX_FOR_OVERLAYS} or later"
        return Finding("Linux", CheckState.WARNING, detail, fix)
    return Finding("Linux", CheckState.OK, release)


def _unusable(program: Program, problem: str, fix: str) -> Finding:
    if program.loss:
        return Finding(program.name, CheckState.WARNING, f"{problem}, so {program.loss}", fix)
    return Finding(program.name, CheckState.FAILURE, f"{problem}, so nothing can be built", fix)


def _version_in(text: str) -> str:
    match = re.search(r"\d+(\.\d+)+", text)
    if not match:
        return ""
    return match[0]


def _is_older(version: str, than: str) -> bool:
    """An unknown (empty) version counts as new enough."""
    return bool(version) and _version_numbers(version) < _version_numbers(than)


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]
