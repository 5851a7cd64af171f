"""Programs, namespaces, FUSE, and an overlay in the work directory."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Settings
from fatsqsh.ops.doctor.finding import Finding, room
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.namespace import Namespaces, probe_namespaces
from fatsqsh.runtime.protocol import Runtime
from fatsqsh.runtime.roots import overlay
from fatsqsh.runtime.workdir import file_system, is_local, work_directory
from fatsqsh.support import context, process
from fatsqsh.support.errors import Failure

_SLOW = "builds unpack the base, which is slow"
_NO_IMPORT = "registry images cannot be imported"
# The option that prints its version, its package, and what goes wrong without it, unless that is everything.
_PROGRAMS = {
    "enroot": ("version", "enroot", ""),
    "bwrap": ("--version", "bubblewrap", ""),
    "mksquashfs": ("-version", "squashfs-tools", ""),
    "unsquashfs": ("-version", "squashfs-tools", "there is no plain build to fall back on"),
    "squashfuse": ("--help", "squashfuse", _SLOW),
    "nsenter": ("--version", "util-linux", _SLOW),
    "skopeo": ("--version", "skopeo", _NO_IMPORT),
    "umoci": ("--version", "umoci", _NO_IMPORT),
}
# A setting under /proc/sys, the value with which it forbids user namespaces, and the fix.
_FORBIDDING = {
    "kernel/apparmor_restrict_unprivileged_userns": (
        "1",
        "AppArmor restricts them: install Enroot's AppArmor profile",
    ),
    "kernel/unprivileged_userns_clone": ("0", "sysctl -w kernel.unprivileged_userns_clone=1"),
    "user/max_user_namespaces": ("0", "sysctl -w user.max_user_namespaces=65536"),
}


def examine(settings: Settings) -> Iterator[Finding]:
    try:
        runtime = choose_runtime(settings.runtime)
    except Failure as failure:
        yield Finding("runtime", "failure", *str(failure).split("; ", 1))
        yield _program("mksquashfs")
        return
    unused = ("bwrap", "skopeo", "umoci") if runtime.name == "enroot" else ("enroot",)
    yield from (_program(name) for name in _PROGRAMS if name not in unused)
    namespaces = probe_namespaces(runtime)
    yield _namespaces(runtime, namespaces)
    yield _fuse()
    try:
        with work_directory(settings.work_dir) as work:
            yield _work_directory(work.parent, settings.work_dir)
            yield room(
                "work space", shutil.disk_usage(work).free, "set --work-dir to a larger local disk"
            )
            yield _overlay(work, namespaces)
    except (Failure, OSError) as error:
        yield Finding(
            "work directory",
            "failure",
            str(error),
            "set --work-dir to a local disk that you can write",
        )


def _program(name: str) -> Finding:
    option, package, loss = _PROGRAMS[name]
    if not process.which(name):
        detail = f"not installed, so {loss or 'nothing can be built'}"
        return Finding(name, "warning" if loss else "failure", detail, f"install {package}")
    answer = process.capture([name, option], {**context.environ(), **process.clean_environment()})
    found = re.search(r"\d+(\.\d+)+", answer.stdout + answer.stderr)
    version = tuple(map(int, found[0].split("."))) if found else ()
    if version and version < {"enroot": (3, 4), "mksquashfs": (4, 4)}.get(name, ()):
        return Finding(name, "failure", f"{found and found[0]} is too old", f"upgrade {package}")
    if name == "mksquashfs" and mksquashfs.corrupts_sparse_files():
        return Finding(
            name,
            "warning",
            "4.7 to 4.7.4 corrupt sparse files, so holes are stored",
            f"upgrade {package}",
        )
    return Finding(name, "ok", found[0] if found else "installed")


def _namespaces(runtime: Runtime, namespaces: Namespaces) -> Finding:
    if not namespaces.refusal:
        return Finding("user namespaces", "ok", f"allowed to {namespaces.as_root[0]}")
    fix = "allow user namespaces to ordinary users on this node"
    for setting, (value, remedy) in _FORBIDDING.items():
        with suppress(OSError):
            fix = remedy if Path("/proc/sys", setting).read_text().strip() == value else fix
    # AppArmor may allow them to bwrap, though not to unshare.
    own = (
        runtime.name == "bwrap"
        and not process.capture(["bwrap", "--unshare-user", "--bind", "/", "/", "true"]).returncode
    )
    detail = f"{namespaces.refusal}; so {_SLOW if own else 'no container can start'}"
    return Finding("user namespaces", "warning" if own else "failure", detail, fix)


def _fuse() -> Finding:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        fix = "as root: modprobe fuse; chmod 666 /dev/fuse"
        return Finding("FUSE", "warning", f"/dev/fuse: {error.strerror}, so {_SLOW}", fix)
    return Finding("FUSE", "ok", "/dev/fuse opens")


def _work_directory(chosen: Path, wanted: str | None) -> Finding:
    kind, fix = (
        file_system(chosen)[0],
        "set --work-dir to a local disk that you can write and run programs from",
    )
    if wanted and chosen != Path(wanted).resolve():
        return Finding("work directory", "warning", f"{wanted} cannot be used, so {chosen} is", fix)
    if not is_local(chosen) or kind == "tmpfs":
        return Finding(
            "work directory", "warning", f"{chosen} is on {kind}, not on a local disk", fix
        )
    return Finding("work directory", "ok", f"{chosen} ({kind})")


def _overlay(work: Path, namespaces: Namespaces) -> Finding:
    (work / "tree/directory/inner").mkdir(parents=True)
    try:
        mksquashfs.pack(work / "tree", work / "trial.sqsh", [])
        with overlay([work / "trial.sqsh"], work, namespaces) as root:
            replace = ["sh", "-c", 'rm -r "$0" && mkdir "$0"', str(root.path / "directory")]
            process.run([*root.enter, *replace], Cause.RUNTIME, "replacing a directory")
    except Failure as failure:
        fix = "fix the findings above; it also needs Linux 5.11, and a --work-dir on ext4, XFS or Btrfs"
        return Finding("overlay", "warning", f"{failure}; so {_SLOW}", fix)
    return Finding("overlay", "ok", "mounted over a squashfs, and changed")
