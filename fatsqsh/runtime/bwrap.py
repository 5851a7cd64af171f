"""Bubblewrap, started as Enroot would start the same image."""

from __future__ import annotations

import os
from pathlib import Path

from fatsqsh.guest.startup import start_command
from fatsqsh.model.request import RuntimeName
from fatsqsh.runtime import oci
from fatsqsh.runtime.protocol import Container, Launch, Mount, Pull
from fatsqsh.runtime.seccomp import pretend_filter
from fatsqsh.runtime.site import uses_login_shell
from fatsqsh.support import context

_SYSTEM_MOUNTS = (
    ("--bind", "/proc", "/proc"),
    ("--ro-bind-try", "/sys", "/sys"),
    ("--dev-bind", "/dev", "/dev"),
    ("--tmpfs", "/run"),
    ("--dir", "/run/lock"),
    ("--tmpfs", "/tmp"),
    ("--ro-bind-try", "/etc/hosts", "/etc/hosts"),
    ("--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"),
)

# bwrap reads its seccomp filter from a descriptor. A shell opens it, and then becomes bwrap.
_FILTER_DESCRIPTOR = "8"
_BWRAP_WITH_FILTER = f'exec bwrap "$@" {_FILTER_DESCRIPTOR}<"$0"'


class Bwrap:
    name = RuntimeName.BWRAP

    def namespace(self) -> list[str]:
        return ["unshare", "--user", "--map-root-user", "--mount"]

    def launch(self, container: Container, private: Path) -> Launch:
        seccomp_filter = pretend_filter(os.uname().machine)
        filter_file = private / "seccomp"
        filter_file.write_bytes(seccomp_filter)

        command = ["/bin/sh", "-c", _BWRAP_WITH_FILTER, str(filter_file)]
        command += [*_user_options(container.user), "--die-with-parent"]
        command += ["--bind", str(container.root), "/"]
        for option in _SYSTEM_MOUNTS:
            command += option
        if container.mount_home:
            command += ["--bind-try", context.environ().get("HOME", "/nonexistent"), "/root"]
        for mount in container.mounts:
            # Left to itself, bubblewrap would make missing parents with mode 700, and Enroot 755.
            command += ["--dir", os.path.dirname(mount.target.rstrip("/")) or "/"]
            command += _bind_option(mount)
        if not container.writable:
            command += ["--remount-ro", "/"]
        if seccomp_filter:
            command += ["--seccomp", _FILTER_DESCRIPTOR]
        command += ["--chdir", "/", "--"]
        command += [*start_command(container.script, uses_login_shell()), *container.arguments]
        return Launch(command, env={})

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        oci.pull(pull, output, private)


def _user_options(user: tuple[int, int] | None) -> list[str]:
    if user is None:
        return ["--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"]
    return ["--unshare-user", "--uid", str(user[0]), "--gid", str(user[1])]


def _bind_option(mount: Mount) -> list[str]:
    if mount.source == "tmpfs":
        return ["--tmpfs", mount.target]
    if mount.source == "umount":  # it undoes a mount of the site's, and bwrap has none
        return []
    if mount.writable:
        return ["--bind", mount.source, mount.target]
    return ["--ro-bind", mount.source, mount.target]
