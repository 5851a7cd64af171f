"""Enroot 3.4 to 4.x."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fatsqsh.model.request import RuntimeName
from fatsqsh.runtime import enroot_import
from fatsqsh.runtime.protocol import Container, Launch, Mount, Pull
from fatsqsh.support import context

_HOST_FILE = "none x-create=file,bind,ro,nosuid,nodev,noexec,private,nofail,silent 0 -1"
# A build does without the site's configuration, so it has to name even these mounts itself.
_BUILD_FSTAB = f"""\
/proc /proc none x-create=dir,rbind,rw,nosuid,nodev,noexec,rslave 0 -1
/sys /sys none x-create=dir,rbind,ro,nosuid,nodev,noexec,rslave 0 -1
/dev /dev none x-create=dir,rbind,rw,nosuid,noexec,rslave 0 -1
tmpfs /tmp tmpfs x-create=dir,rw,nosuid,nodev,mode=1777 0 -1
tmpfs /run tmpfs x-create=dir,rw,nosuid,nodev,mode=755 0 -1
tmpfs /run/lock tmpfs x-create=dir,rw,nosuid,nodev,mode=1777 0 -1
/etc/hosts /etc/hosts {_HOST_FILE}
/etc/resolv.conf /etc/resolv.conf {_HOST_FILE}
"""


class Enroot:
    name = RuntimeName.ENROOT

    def namespace(self) -> list[str]:
        # Where AppArmor restricts user namespaces, Enroot's profile allows them to this program.
        return ["enroot-nsenter", "--user", "--mount", "--remap-root"]

    def launch(self, container: Container, private: Path) -> Launch:
        env = _start_environment(container, private)
        env |= enroot_import.private_paths(private)
        # Enroot knows a container by its name within the data path.
        env["ENROOT_DATA_PATH"] = str(container.root.parent)

        # The mounts go through a file, since --mount cannot spell a path with a colon or a space.
        fstab = private / "fstab"
        fstab.write_bytes(os.fsencode("".join(map(_fstab_line, container.mounts))))
        conf = private / "conf"
        conf.write_text(f"mounts() {{ cat {fstab}; }}\n")
        rc = private / "rc"
        rc.write_bytes(os.fsencode(container.script))

        command = ["enroot", "start", "--root", "--conf", str(conf), "--rc", str(rc)]
        if container.writable:
            command.append("--rw")
        command += ["--", container.root.name, *container.arguments]
        return Launch(command, env)

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        enroot_import.pull(pull, output, private)


def _start_environment(container: Container, private: Path) -> dict[str, str]:
    """A job gets the caller's. A build gets a configuration of our own, which has no hooks."""
    if container.for_job:
        return dict(context.environ())
    mounts = private / "etc/mounts.d"
    mounts.mkdir(parents=True)
    (mounts / "build.fstab").write_text(_BUILD_FSTAB)
    env = {
        "ENROOT_SYSCONF_PATH": str(private / "etc"),
        "ENROOT_CONFIG_PATH": str(private / "config"),
        "ENROOT_UNSHARE_NET": "no",
        "ENROOT_ROOTFS_WRITABLE": "no",
        "HOME": str(private),
    }
    for name in ("ENROOT_LOGIN_SHELL", "ENROOT_LIBRARY_PATH"):
        if name in context.environ():
            env[name] = context.environ()[name]
    return env


def _fstab_line(mount: Mount) -> str:
    paths = f"{_fstab_path(mount.source)} {_fstab_path(mount.target)}"
    if mount.writable:
        return f"{paths} none x-create=auto,rbind,rw 0 0\n"
    return f"{paths} none x-create=auto,rbind,ro 0 0\n"


def _fstab_path(path: str) -> str:
    """An fstab spells white space and backslashes in octal."""
    return re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", path)
