"""Bubblewrap, started as Enroot would start the same image."""

from __future__ import annotations

import os
from pathlib import Path

from fatsqsh.runtime import oci
from fatsqsh.runtime.protocol import Container, Launch, Pull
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
# Enroot's login shell lets the image's profile replace PATH, and so decide which Python gets the packages.
_LOGIN = """
shell=/bin/sh
[ -r /etc/passwd ] && while IFS=: read -r _ _ id _ _ _ program; do
    [ "$id" = 0 ] && [ -x "$program" ] && shell=$program && break
done </etc/passwd
exec "${SHELL:-$shell}" -l -c "$0" fatsqsh "$@"
"""


class Bwrap:
    name = "bwrap"

    def namespace(self) -> list[str]:
        return ["unshare", "--user", "--map-root-user", "--mount"]

    def launch(self, container: Container, private: Path) -> Launch:
        words = [
            "--unshare-user",
            "--uid",
            "0",
            "--gid",
            "0",
            "--cap-add",
            "ALL",
            "--die-with-parent",
        ]
        words += [
            "--bind",
            str(container.root),
            "/",
            "--bind",
            "/proc",
            "/proc",
            "--ro-bind-try",
            "/sys",
            "/sys",
        ]
        words += [
            "--dev-bind",
            "/dev",
            "/dev",
            "--tmpfs",
            "/run",
            "--dir",
            "/run/lock",
            "--tmpfs",
            "/tmp",
        ]
        for file in ("/etc/hosts", "/etc/resolv.conf"):
            words += ["--ro-bind-try", file, file]
        for mount in container.mounts:
            words += ["--bind" if mount.writable else "--ro-bind", mount.source, mount.target]
        program = pretend_filter(os.uname().machine)
        (private / "seccomp").write_bytes(program)
        words += ["--seccomp", "8"] if program else []
        login = is_on(enroot_setting("ENROOT_LOGIN_SHELL") or "yes")
        start = _ENVIRONMENT + (_LOGIN if login else 'exec /bin/sh -c "$0" fatsqsh "$@"')
        words += [
            "--chdir",
            "/",
            "--",
            "/bin/sh",
            "-c",
            start,
            container.script,
            *container.arguments,
        ]
        return Launch(
            ["/bin/sh", "-c", 'exec bwrap "$@" 8<"$0"', str(private / "seccomp"), *words], {}
        )

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        oci.pull(pull, output, private)
