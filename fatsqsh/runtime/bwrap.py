"""Bubblewrap, started as Enroot would start the same image."""

from __future__ import annotations

import os
from pathlib import Path

from fatsqsh.model.request import RuntimeName
from fatsqsh.runtime import oci
from fatsqsh.runtime.protocol import Container, Launch, Mount, Pull
from fatsqsh.runtime.seccomp import pretend_filter
from fatsqsh.runtime.site import enroot_setting, is_on

# Enroot reads /etc/environment as text, not as shell, and strips one pair of quotes.
_ENVIRONMENT = r"""
unset LC_ALL
export HOME=/root USER=root PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
[ -r /etc/environment ] && while read -r line || [ -n "$line" ]; do
    name=${line%%=*} value=${line#*=}
    case $name in "$line" | '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    case $value in [\"\']*[\"\']) value=${value#?} value=${value%?} ;; esac
    export "$name=$value"
done </etc/environment
unset name value line
"""
# Enroot starts a login shell. So the image's profile may replace PATH, and thereby decide which
# Python gets the packages.
_LOGIN = """
shell=/bin/sh
[ -r /etc/passwd ] && while IFS=: read -r _ _ id _ _ _ program; do
    [ "$id" = 0 ] && [ -x "$program" ] && shell=$program && break
done </etc/passwd
exec "${SHELL:-$shell}" -l -c "$0" fatsqsh "$@"
"""
_NO_LOGIN = 'exec /bin/sh -c "$0" fatsqsh "$@"'

_AS_ROOT = ("--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL")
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
        command += [*_AS_ROOT, "--die-with-parent"]
        command += ["--bind", str(container.root), "/"]
        for option in _SYSTEM_MOUNTS:
            command += option
        for mount in container.mounts:
            command += _bind_option(mount)
        if seccomp_filter:
            command += ["--seccomp", _FILTER_DESCRIPTOR]
        command += ["--chdir", "/", "--"]
        command += ["/bin/sh", "-c", _start_script(), container.script, *container.arguments]
        return Launch(command, env={})

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        oci.pull(pull, output, private)


def _bind_option(mount: Mount) -> list[str]:
    if mount.writable:
        return ["--bind", mount.source, mount.target]
    return ["--ro-bind", mount.source, mount.target]


def _start_script() -> str:
    """Sets the container up as Enroot would, and then runs the shell text in `$0`."""
    if is_on(enroot_setting("ENROOT_LOGIN_SHELL") or "yes"):
        return _ENVIRONMENT + _LOGIN
    return _ENVIRONMENT + _NO_LOGIN
