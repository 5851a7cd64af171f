"""The runtime, namespaces, FUSE, and an overlay in the work directory."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import RuntimeName, Settings
from fatsqsh.ops.doctor import versions
from fatsqsh.ops.doctor.finding import SLOW, Finding, State, room
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.namespace import Namespaces, probe_namespaces
from fatsqsh.runtime.protocol import Runtime
from fatsqsh.runtime.roots import overlay
from fatsqsh.runtime.workdir import file_system, is_local, work_directory
from fatsqsh.support import process
from fatsqsh.support.errors import Failure, NotInstalled

OVERLAY = "overlay"  # the name of the check that mounts an image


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


def examine(settings: Settings) -> Iterator[Finding]:
    try:
        runtime = choose_runtime(settings.runtime)
    except NotInstalled as missing:
        yield Finding("runtime", State.FAILURE, missing.problem, missing.fix)
        yield versions.examine_program(versions.MKSQUASHFS)
        return
    yield from versions.examine(runtime.name)
    namespaces = probe_namespaces(runtime)
    yield _namespaces(runtime, namespaces)
    yield _fuse()
    try:
        with work_directory(settings.work_dir) as work:
            yield _work_directory(work.parent, settings.work_dir)
            free = shutil.disk_usage(work).free
            yield room("work space", free, "set --work-dir to a larger local disk")
            yield _overlay(work, namespaces)
    except (Failure, OSError) as error:
        fix = "set --work-dir to a local disk that you can write"
        yield Finding("work directory", State.FAILURE, str(error), fix)


def _namespaces(runtime: Runtime, namespaces: Namespaces) -> Finding:
    check = "user namespaces"
    if not namespaces.refusal:
        return Finding(check, State.OK, f"allowed to {namespaces.as_root[0]}")
    fix = _namespace_fix()
    if runtime.name == RuntimeName.BWRAP and _bwrap_starts():
        return Finding(check, State.WARNING, f"{namespaces.refusal}; so {SLOW}", fix)
    return Finding(check, State.FAILURE, f"{namespaces.refusal}; so no container can start", fix)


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


def _fuse() -> Finding:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        fix = "as root: modprobe fuse; chmod 666 /dev/fuse"
        return Finding("FUSE", State.WARNING, f"/dev/fuse: {error.strerror}, so {SLOW}", fix)
    return Finding("FUSE", State.OK, "/dev/fuse opens")


def _work_directory(chosen: Path, wanted: str | None) -> Finding:
    check = "work directory"
    fix = "set --work-dir to a local disk that you can write and run programs from"
    if wanted and chosen != Path(wanted).resolve():
        return Finding(check, State.WARNING, f"{wanted} cannot be used, so {chosen} is", fix)
    kind, _ = file_system(chosen)
    if not is_local(chosen) or kind == "tmpfs":
        return Finding(check, State.WARNING, f"{chosen} is on {kind}, not on a local disk", fix)
    return Finding(check, State.OK, f"{chosen} ({kind})")


def _overlay(work: Path, namespaces: Namespaces) -> Finding:
    """Replacing a directory of the lower image is the change that needs the overlay's xattrs."""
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
        return Finding(OVERLAY, State.WARNING, f"{failure}; so {SLOW}", fix)
    return Finding(OVERLAY, State.OK, "mounted over a squashfs, and changed")
