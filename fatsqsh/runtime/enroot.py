"""Enroot 3.4 to 4.x."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.guest.variables import passed_variables
from fatsqsh.model.references import DOCKER_HUB
from fatsqsh.runtime.mksquashfs import limits
from fatsqsh.runtime.protocol import Container, Launch, Mount, Pull
from fatsqsh.runtime.site import enroot_setting
from fatsqsh.squashfs.options import LIKE_ENROOT
from fatsqsh.support import allocation, context, process

_BUILD_FSTAB = """\
/proc /proc none x-create=dir,rbind,rw,nosuid,nodev,noexec,rslave 0 -1
/sys /sys none x-create=dir,rbind,ro,nosuid,nodev,noexec,rslave 0 -1
/dev /dev none x-create=dir,rbind,rw,nosuid,noexec,rslave 0 -1
tmpfs /run tmpfs x-create=dir,rw,nosuid,nodev,mode=755 0 -1
tmpfs /run/lock tmpfs x-create=dir,rw,nosuid,nodev,mode=1777 0 -1
/etc/hosts /etc/hosts none x-create=file,bind,ro,nosuid,nodev,noexec,private,nofail,silent 0 -1
/etc/resolv.conf /etc/resolv.conf none x-create=file,bind,ro,nosuid,nodev,noexec,private,nofail,silent 0 -1
"""


class Enroot:
    name = "enroot"

    def namespace(self) -> list[str]:
        # Where AppArmor restricts user namespaces, Enroot's profile allows them to this program.
        return ["enroot-nsenter", "--user", "--mount", "--remap-root"]

    def launch(self, container: Container, private: Path) -> Launch:
        env = (
            dict(context.environ())
            if container.for_job
            else _kept("ENROOT_LOGIN_SHELL", "ENROOT_LIBRARY_PATH")
        )
        env |= _private_paths(private) | {"ENROOT_DATA_PATH": str(container.root.parent)}
        fstab = "".join(map(_fstab_line, container.mounts))
        if not container.for_job:
            env |= {
                "ENROOT_SYSCONF_PATH": str(private / "etc"),
                "ENROOT_CONFIG_PATH": str(private / "config"),
            }
            env |= {"ENROOT_UNSHARE_NET": "no", "HOME": str(private)}
            (private / "etc/mounts.d").mkdir(parents=True)
            (private / "etc/mounts.d/build.fstab").write_text(_BUILD_FSTAB)
        # Through a file, since --mount cannot spell a path with a colon or a space.
        (private / "fstab").write_bytes(os.fsencode(fstab))
        (private / "conf").write_text(f"mounts() {{ cat {private}/fstab; }}\n")
        (private / "rc").write_bytes(os.fsencode(container.script))
        options = ["--rw", "--root", "--conf", str(private / "conf"), "--rc", str(private / "rc")]
        return Launch(
            ["enroot", "start", *options, "--", container.root.name, *container.arguments], env
        )

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        env = passed_variables(context.environ(), ()) | {
            k: v for k, v in context.environ().items() if k.startswith("ENROOT_")
        }
        squash = enroot_setting("ENROOT_SQUASH_OPTIONS") or " ".join(
            [*LIKE_ENROOT, "-exit-on-error"]
        )
        env |= _private_paths(private) | {
            "HOME": str(private),
            "ENROOT_CONFIG_PATH": str(private),
            "ENROOT_MAX_PROCESSORS": str(allocation.cpus()),
            "ENROOT_SQUASH_OPTIONS": " ".join([squash, *([] if "-mem" in squash else limits())]),
            "ENROOT_ALLOW_HTTP": "yes" if pull.plain_http else "no",
        }
        if pull.login:
            # curl gives the `default` line to the token service too, whose host may not be the registry's.
            host = pull.image.host.partition(":")[0]
            login = f"login {pull.login[0]} password {_netrc_word(pull.login[1])}"
            machines = [
                f"machine {host}",
                *(["machine auth.docker.io"] if host == DOCKER_HUB else []),
                "default",
            ]
            (private / ".credentials").write_text(
                "".join(f"{machine} {login}\n" for machine in machines)
            )
        # Enroot refuses a file that exists, and the staged one has to.
        image, uri = private / "image.sqsh", f"docker://{pull.image._replace(user='').for_pyxis()}"
        process.run(
            ["enroot", "import", "--arch", pull.arch, "-o", image, uri],
            Cause.IMPORT,
            "enroot import",
            env,
        )
        shutil.copyfile(image, output)


def _kept(*names: str) -> dict[str, str]:
    return {name: context.environ()[name] for name in names if name in context.environ()}


def _private_paths(private: Path) -> dict[str, str]:
    """A compute node may lack the caller's XDG_RUNTIME_DIR, and its home may be read-only."""
    paths = {
        f"ENROOT_{kind}_PATH": private / kind.lower()
        for kind in ("RUNTIME", "CACHE", "DATA", "TEMP")
    }
    for path in paths.values():
        path.mkdir()
    return {name: str(path) for name, path in paths.items()}


def _fstab_line(mount: Mount) -> str:
    source, target = (
        re.sub(r"[ \t\n\\]", lambda m: f"\\{ord(m[0]):03o}", path) for path in mount[:2]
    )
    return f"{source} {target} none x-create=auto,rbind,{'rw' if mount.writable else 'ro'} 0 0\n"


def _netrc_word(text: str) -> str:
    """Quoted only where it must be, since curl before 7.84 reads no quotes. Enroot would expand a leading $."""
    if not re.search(r'\s|^[$"]', text):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'
