"""Enroot 3.4 to 4.x."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path

from fatsqsh.model.request import RuntimeName
from fatsqsh.runtime import enroot_import
from fatsqsh.runtime.protocol import Container, Launch, Mount, Pull
from fatsqsh.support import context

_LINKS_IN_CONTAINER = "/run/.fatsqsh-links"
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

        # The mounts go through a file, since --mount cannot spell a path with a colon.
        mounts = _through_links(container.mounts, private / "links")
        fstab = private / "fstab"
        fstab.write_bytes(os.fsencode("".join(map(_fstab_line, mounts))))
        conf = private / "conf"
        conf.write_text(f"mounts() {{ cat {shlex.quote(str(fstab))}; }}\n")
        rc = private / "rc"
        rc.write_bytes(os.fsencode(container.script))

        command = [*_as_user(container.started_by or container.user), "enroot", "start"]
        command += ["--conf", str(conf), "--rc", str(rc)]
        env["ENROOT_REMAP_ROOT"] = _yes_or_no(container.user is None)
        if container.mount_home is not None:
            env["ENROOT_MOUNT_HOME"] = _yes_or_no(container.mount_home)
        for name, value in container.variables.items():
            if value and "\n" not in value:  # Enroot keeps variables in a file, one on each line
                command += ["--env", name]
        if container.writable:
            command.append("--rw")
        command += ["--", container.root.name, *container.arguments]
        return Launch(command, env)

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        enroot_import.pull(pull, output, private)


def _as_user(user: tuple[int, int] | None) -> list[str]:
    """A root's mounts lie in a namespace where we are root, and Enroot would take us for root."""
    if user is None:
        return []
    program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("as_user.py"))]
    words = [*program, *map(str, user)]
    libraries = context.environ().get("LD_LIBRARY_PATH")
    if libraries:  # a Python from a site's modules may need it, but Enroot must not get it
        return ["env", f"LD_LIBRARY_PATH={libraries}", *words, "env", "-u", "LD_LIBRARY_PATH"]
    return words


def _yes_or_no(setting: bool) -> str:
    return "yes" if setting else "no"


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


def _through_links(mounts: list[Mount], links: Path) -> list[Mount]:
    """Reach each path that an fstab cannot spell through a symbolic link.

    An fstab has octal escapes for white space, but Enroot's usual build does not read them.
    """
    links.mkdir()

    def spell(path: str, links_as_seen: str) -> str:
        if not re.search(r"[\s\\]", path):
            return path
        name = str(len(os.listdir(links)))
        (links / name).symlink_to(path)
        return f"{links_as_seen}/{name}"

    spelled = []
    for mount in mounts:
        source = spell(mount.source, str(links))
        target = spell(mount.target, _LINKS_IN_CONTAINER)
        if target != mount.target:  # Enroot resolves a target within the container's root
            spelled.append(Mount(str(links), _LINKS_IN_CONTAINER))
        spelled.append(mount._replace(source=source, target=target))
    return list(dict.fromkeys(spelled))


def _fstab_line(mount: Mount) -> str:
    if mount.options:
        return f"{mount.source} {mount.target} {mount.options}\n"
    if mount.writable:
        return f"{mount.source} {mount.target} none x-create=auto,rbind,rw 0 0\n"
    return f"{mount.source} {mount.target} none x-create=auto,rbind,ro 0 0\n"
