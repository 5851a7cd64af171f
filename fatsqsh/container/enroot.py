"""Starts containers and imports images with Enroot 3.4 to 4.x."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path

from msgspec.structs import replace

from fatsqsh.container.mksquashfs import limits
from fatsqsh.container.runtime import LINKS_IN_CONTAINER, Container, Launch, Pull, helper_program
from fatsqsh.container.site import ACCESS_TOKEN, enroot_setting, network_variables
from fatsqsh.core import allocation, context, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.passed_variables import passed_variables
from fatsqsh.core.references import DOCKER_HUB
from fatsqsh.core.request import RuntimeName
from fatsqsh.squashfs.image import LIKE_ENROOT

_HOST_FILE = "none x-create=file,bind,ro,nosuid,nodev,noexec,private,nofail,silent 0 -1"
# A build does without the site's configuration, so it has to name even these mounts itself.
_BUILD_FSTAB = f"""\
/proc /proc none x-create=dir,rbind,rw,nosuid,nodev,noexec,rslave 0 -1
/sys /sys none x-create=dir,rbind,ro,nosuid,nodev,noexec,rslave 0 -1
/dev /dev none x-create=dir,rbind,rw,nosuid,noexec,rslave 0 -1
/etc/hosts /etc/hosts {_HOST_FILE}
/etc/resolv.conf /etc/resolv.conf {_HOST_FILE}
"""
_SCRATCH_FSTAB = """\
tmpfs /tmp tmpfs x-create=dir,rw,nosuid,nodev,mode=1777 0 -1
tmpfs /run tmpfs x-create=dir,rw,nosuid,nodev,mode=755 0 -1
tmpfs /run/lock tmpfs x-create=dir,rw,nosuid,nodev,mode=1777 0 -1
"""
_WITH_HOME_OF_A_BUILD = """\
hooks() { grep -q ^HOME= "$ENROOT_ENVIRON" || echo HOME=/root >>"$ENROOT_ENVIRON"; }
"""


class Enroot:
    name = RuntimeName.ENROOT

    def namespace(self) -> list[str]:
        # Where AppArmor restricts user namespaces, Enroot's profile allows them to this program.
        return ["enroot-nsenter", "--user", "--mount", "--remap-root"]

    def launch(self, root: Path, container: Container, private: Path) -> Launch:
        env = _start_environment(container, private)
        env |= _private_paths(private)
        # Enroot knows a container by its name within the data path.
        env["ENROOT_DATA_PATH"] = str(root.parent)

        # The mounts go through a file, since --mount cannot spell a path with a colon.
        mounts = _through_links(container.mounts, private / "links")
        fstab = private / "fstab"
        fstab.write_bytes(os.fsencode("".join(map(_fstab_line, mounts))))
        conf = private / "conf"
        hooks = _WITH_HOME_OF_A_BUILD if container.logs_in_as_a_build else ""
        conf.write_text(f"mounts() {{ cat {shlex.quote(str(fstab))}; }}\n{hooks}")
        rc = private / "rc"
        rc.write_bytes(os.fsencode(container.script))

        command = [*_as_user(container.started_by or container.user), "enroot", "start"]
        command += ["--conf", str(conf), "--rc", str(rc)]
        env["ENROOT_REMAP_ROOT"] = _yes_or_no(container.user is None)
        env["ENROOT_ROOTFS_WRITABLE"] = _yes_or_no(container.writable)
        if container.mount_home is not None:
            env["ENROOT_MOUNT_HOME"] = _yes_or_no(container.mount_home)
        for name, value in container.variables.items():
            if value and "\n" not in value:  # Enroot keeps variables in a file, one on each line
                command += ["--env", name]
        command += ["--", root.name, *container.arguments]
        return Launch(command, env)

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        _import_image(pull, output, private)

    def downloads(self, private: Path) -> Path:
        return private / "cache"


def _as_user(user: tuple[int, int] | None) -> list[str]:
    """A prefix that runs Enroot as `user`, since we are root in the namespace of the mounts."""
    if user is None:
        return []
    # Enroot must not get the LD_LIBRARY_PATH that our Python may need.
    return [*helper_program("as_user.py"), *map(str, user), "env", "-u", "LD_LIBRARY_PATH"]


def _yes_or_no(setting: bool) -> str:
    return "yes" if setting else "no"


def _start_environment(container: Container, private: Path) -> dict[str, str]:
    """Enroot's environment: the caller's for a job, a private one without hooks for a build."""
    if container.for_job:
        return dict(context.environ())
    mounts = private / "etc/mounts.d"
    mounts.mkdir(parents=True)
    scratch = "" if container.is_like_dockers else _SCRATCH_FSTAB
    (mounts / "build.fstab").write_text(scratch + _BUILD_FSTAB)
    env = {
        "ENROOT_SYSCONF_PATH": str(private / "etc"),
        "ENROOT_CONFIG_PATH": str(private / "config"),
        **{f"ENROOT_UNSHARE_{kind}": "no" for kind in ("PID", "NET", "IPC", "UTS")},
        "HOME": str(private),
    }
    for name in ("ENROOT_LOGIN_SHELL", "ENROOT_LIBRARY_PATH"):
        if name in context.environ():
            env[name] = context.environ()[name]
    if container.is_like_dockers:
        env["ENROOT_LOGIN_SHELL"] = "no"
    return env | dict(container.variables)


def _through_links(mounts: list[Mount], links: Path) -> list[Mount]:
    """Reach each path that an fstab cannot spell through a symbolic link.

    An fstab has octal escapes for white space, but Enroot's usual build does not read them.
    Enroot also expands ${NAME} there.
    """
    links.mkdir()

    def spell(path: str, links_as_seen: str) -> str:
        if not re.search(r"[\s\\$]", path):
            return path
        name = str(len(os.listdir(links)))
        (links / name).symlink_to(path)
        return f"{links_as_seen}/{name}"

    spelled = []
    for mount in mounts:
        source = spell(mount.source, str(links))
        target = spell(mount.target, LINKS_IN_CONTAINER)
        if target != mount.target:  # Enroot resolves a target within the container's root
            spelled.append(Mount(str(links), LINKS_IN_CONTAINER))
        spelled.append(mount._replace(source=source, target=target))
    return list(dict.fromkeys(spelled))


def _fstab_line(mount: Mount) -> str:
    if mount.options:
        return f"{mount.source} {mount.target} {mount.options}\n"
    if mount.writable:
        return f"{mount.source} {mount.target} none x-create=auto,rbind,rw 0 0\n"
    return f"{mount.source} {mount.target} none x-create=auto,rbind,ro 0 0\n"


def _import_image(pull: Pull, output: Path, private: Path) -> None:
    """Run `enroot import`. A retry with the same `private` reuses the downloaded layers."""
    env = _import_environment(pull, private)
    _write_login(pull, private)
    uri = f"docker://{replace(pull.image, user='').for_pyxis()}"
    # `output` exists already, and Enroot refuses to overwrite a file.
    imported = private / "image.sqsh"
    imported.unlink(missing_ok=True)
    command = ["enroot", "import", "--arch", pull.arch, "-o", str(imported), uri]
    process.run(command, Cause.IMPORT, "enroot import", env)
    shutil.copyfile(imported, output)


def _write_login(pull: Pull, private: Path) -> None:
    credentials = private / ".credentials"
    curl_settings = private / ".curlrc"
    credentials.unlink(missing_ok=True)
    curl_settings.unlink(missing_ok=True)
    if not pull.login:
        return
    user, password = pull.login
    if user == ACCESS_TOKEN:
        # With this header the registry never asks for a login. curl sends it to no other host.
        curl_settings.write_text(f"header = {_quoted(f'Authorization: Bearer {password}')}\n")
    else:
        credentials.write_text(_netrc(pull.image.host, user, password))


def _import_environment(pull: Pull, private: Path) -> dict[str, str]:
    env = passed_variables(context.environ(), ())
    for name, value in context.environ().items():
        if name.startswith("ENROOT_"):
            env[name] = value
    env |= network_variables()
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
        (private / kind).mkdir(exist_ok=True)
        variables[f"ENROOT_{kind.upper()}_PATH"] = str(private / kind)
    return variables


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
    """Quote a password only where needed, since curl before 7.84 does not understand quotes.

    A leading $ needs quotes because Enroot would expand it.
    """
    if not re.search(r'\s|^[$"]', text):
        return text
    return _quoted(text)


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
