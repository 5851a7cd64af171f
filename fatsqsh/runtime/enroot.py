"""Enroot 3.4 to 4.x."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.guest.variables import passed_variables
from fatsqsh.model.references import DOCKER_HUB
from fatsqsh.model.request import RuntimeName
from fatsqsh.runtime.mksquashfs import limits
from fatsqsh.runtime.protocol import Container, Launch, Mount, Pull
from fatsqsh.runtime.site import enroot_setting
from fatsqsh.squashfs.options import LIKE_ENROOT
from fatsqsh.support import allocation, context, process

_HOST_FILE = "none x-create=file,bind,ro,nosuid,nodev,noexec,private,nofail,silent 0 -1"
# A build does without the site's configuration, so it has to name even these mounts itself.
_BUILD_FSTAB = f"""\
/proc /proc none x-create=dir,rbind,rw,nosuid,nodev,noexec,rslave 0 -1
/sys /sys none x-create=dir,rbind,ro,nosuid,nodev,noexec,rslave 0 -1
/dev /dev none x-create=dir,rbind,rw,nosuid,noexec,rslave 0 -1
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
        env |= _private_paths(private)
        # Enroot knows a container by its name within the data path.
        env["ENROOT_DATA_PATH"] = str(container.root.parent)

        # The mounts go through a file, since --mount cannot spell a path with a colon or a space.
        fstab = private / "fstab"
        fstab.write_bytes(os.fsencode("".join(map(_fstab_line, container.mounts))))
        conf = private / "conf"
        conf.write_text(f"mounts() {{ cat {fstab}; }}\n")
        rc = private / "rc"
        rc.write_bytes(os.fsencode(container.script))

        command = ["enroot", "start", "--rw", "--root", "--conf", str(conf), "--rc", str(rc)]
        command += ["--", container.root.name, *container.arguments]
        return Launch(command, env)

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        env = _import_environment(pull, private)
        if pull.login:
            user, password = pull.login
            (private / ".credentials").write_text(_netrc(pull.image.host, user, password))
        uri = f"docker://{pull.image._replace(user='').for_pyxis()}"
        # `output` exists already, and Enroot refuses to overwrite a file.
        imported = private / "image.sqsh"
        command = ["enroot", "import", "--arch", pull.arch, "-o", str(imported), uri]
        process.run(command, Cause.IMPORT, "enroot import", env)
        shutil.copyfile(imported, output)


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
        "HOME": str(private),
    }
    for name in ("ENROOT_LOGIN_SHELL", "ENROOT_LIBRARY_PATH"):
        if name in context.environ():
            env[name] = context.environ()[name]
    return env


def _import_environment(pull: Pull, private: Path) -> dict[str, str]:
    env = passed_variables(context.environ(), ())
    for name, value in context.environ().items():
        if name.startswith("ENROOT_"):
            env[name] = value
    env |= _private_paths(private)
    env |= {
        "HOME": str(private),
        "ENROOT_CONFIG_PATH": str(private),
        "ENROOT_MAX_PROCESSORS": str(allocation.cpus()),
        "ENROOT_SQUASH_OPTIONS": _squash_options(),
        "ENROOT_ALLOW_HTTP": "no",
    }
    if pull.plain_http:
        env["ENROOT_ALLOW_HTTP"] = "yes"
    return env


def _squash_options() -> str:
    """The site's options for mksquashfs, kept within this job's CPUs and memory."""
    options = enroot_setting("ENROOT_SQUASH_OPTIONS")
    if not options:
        options = " ".join([*LIKE_ENROOT, "-exit-on-error"])
    if "-mem" in options:
        return options
    return " ".join([options, *limits()])


def _private_paths(private: Path) -> dict[str, str]:
    """A compute node may lack the caller's XDG_RUNTIME_DIR, and its home may be read-only."""
    variables = {}
    for kind in ("runtime", "cache", "data", "temp"):
        (private / kind).mkdir()
        variables[f"ENROOT_{kind.upper()}_PATH"] = str(private / kind)
    return variables


def _fstab_line(mount: Mount) -> str:
    paths = f"{_fstab_path(mount.source)} {_fstab_path(mount.target)}"
    if mount.writable:
        return f"{paths} none x-create=auto,rbind,rw 0 0\n"
    return f"{paths} none x-create=auto,rbind,ro 0 0\n"


def _fstab_path(path: str) -> str:
    """An fstab spells white space and backslashes in octal."""
    return re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", path)


def _netrc(registry: str, user: str, password: str) -> str:
    """Enroot's credentials file, which it hands to curl."""
    host, _, _ = registry.partition(":")
    machines = [f"machine {host}"]
    if host == DOCKER_HUB:
        machines.append("machine auth.docker.io")
    # The token service needs the login too, and its host may not be the registry's.
    machines.append("default")
    login = f"login {user} password {_netrc_word(password)}"
    return "".join(f"{machine} {login}\n" for machine in machines)


def _netrc_word(text: str) -> str:
    """Quoted only where it must be, since curl before 7.84 reads no quotes.

    A leading $ needs them because Enroot would expand it.
    """
    if not re.search(r'\s|^[$"]', text):
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
