"""The runtime for nodes without Enroot: bubblewrap starts images; skopeo and umoci import them."""

from __future__ import annotations

import base64
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path

from fatsqsh.container.image_config import NOTHING, ImageConfig
from fatsqsh.container.mksquashfs import pack
from fatsqsh.container.runtime import Container, Launch, Pull
from fatsqsh.container.site import IDENTITY_TOKEN, network_variables, uses_login_shell
from fatsqsh.core import context, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import NO_LOGIN_SHELL
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree, user_name
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.kernel import pretend_filter
from fatsqsh.core.passed_variables import passed_variables
from fatsqsh.core.references import docker_arch
from fatsqsh.core.request import RuntimeName
from fatsqsh.squashfs.image import LIKE_ENROOT

_SYSTEM_MOUNTS = (
    ("--bind", "/proc", "/proc"),
    ("--ro-bind-try", "/sys", "/sys"),
    ("--dev-bind", "/dev", "/dev"),
    ("--ro-bind-try", "/etc/hosts", "/etc/hosts"),
    ("--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"),
)
_SCRATCH_MOUNTS = ("--tmpfs", "/run", "--dir", "/run/lock", "--tmpfs", "/tmp")

_ACCOUNT_FILES = ("passwd", "group")
# bwrap reads its seccomp filter from a descriptor. A shell opens it, and then becomes bwrap.
# Only that shell can see the root, so it also adds the image's accounts to any that we have made.
_FILTER_DESCRIPTOR = "8"
_BWRAP_WITH_FILTER = f"""
for file in {" ".join(_ACCOUNT_FILES)}; do
    [ -f "$0/$file" ] && [ -f "$1/etc/$file" ] && cat "$1/etc/$file" >>"$0/$file"
done
shift
exec bwrap "$@" {_FILTER_DESCRIPTOR}<"$0/seccomp"
"""


# Enroot reads /etc/environment as text, not as shell, and strips two pairs of quotes. It
# replaces ${NAME} by the caller's value, so one at the start of a line is empty here.
_ENVIRONMENT = (
    f"nothing='{NOTHING}'"
    + r"""
unset LC_ALL
export HOME="${HOME:-/root}" USER="${USER:-root}"
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
[ -r /etc/environment ] && while read -r line || [ -n "$line" ]; do
    while [ "$line" != "${line#\$\{*\}}" ]; do line=${line#*\}}; done
    while [ "$line" != "${line#*"$nothing"}" ]; do
        line=${line%%"$nothing"*}${line#*"$nothing"}
    done
    name=${line%%=*} value=${line#*=}
    case $name in "$line" | '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    for _ in 1 2; do
        case $value in [\"\']*[\"\']) value=${value#?} value=${value%?} ;; esac
    done
    export "$name=$value"
done </etc/environment
unset name value line nothing
"""
)
# Enroot starts a login shell, so we do too: the image's profile may replace PATH, and so decide
# which Python gets the packages.
_LOGIN = f"""
[ -x {NO_LOGIN_SHELL} ] && exec /bin/sh -c "$0" fatsqsh "$@"
shell=/bin/sh
[ -r /etc/passwd ] && while IFS=: read -r _ _ id _ _ _ program; do
    [ "$id" = 0 ] && [ -x "$program" ] && shell=$program && break
done </etc/passwd
exec "${{SHELL:-$shell}}" -l -c "$0" fatsqsh "$@"
"""
_NO_LOGIN = 'exec /bin/sh -c "$0" fatsqsh "$@"'


class Bwrap:
    name = RuntimeName.BWRAP

    def namespace(self) -> list[str]:
        return ["unshare", "--user", "--map-root-user", "--mount"]

    def launch(self, root: Path, container: Container, private: Path) -> Launch:
        seccomp_filter = pretend_filter(os.uname().machine)
        (private / "seccomp").write_bytes(seccomp_filter)

        command = ["/bin/sh", "-c", _BWRAP_WITH_FILTER, str(private), str(root)]
        command += [*_user_options(container.user), "--die-with-parent"]
        command += ["--bind", str(root), "/"]
        if not container.is_like_dockers:
            command += _SCRATCH_MOUNTS
        for option in _SYSTEM_MOUNTS:
            command += option
        if container.user and container.user[0]:
            command += _account_options(private, *container.user)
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
        login_shell = not container.is_like_dockers and uses_login_shell()
        command += [*_start_command(container.script, login_shell), *container.arguments]
        return Launch(command, env={})

    def pull(self, pull: Pull, output: Path, private: Path) -> None:
        _import_image(pull, output, private)

    def downloads(self, private: Path) -> Path:
        return private / "oci/blobs/sha256"


def _start_command(script: str, login_shell: bool) -> list[str]:
    """A command that runs `script` as Enroot would. Appended words are the script's arguments."""
    if login_shell:
        return ["/bin/sh", "-c", _ENVIRONMENT + _LOGIN, script]
    return ["/bin/sh", "-c", _ENVIRONMENT + _NO_LOGIN, script]


def _user_options(user: tuple[int, int] | None) -> list[str]:
    if user is None:
        return ["--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"]
    return ["--unshare-user", "--uid", str(user[0]), "--gid", str(user[1])]


def _account_options(private: Path, uid: int, gid: int) -> list[str]:
    """As Enroot's hook does, give the user a name in the container. Many programs ask for it."""
    name = user_name(uid)
    home = context.environ().get("HOME", "/")
    (private / "passwd").write_bytes(os.fsencode(f"{name}:x:{uid}:{gid}::{home}:/bin/sh\n"))
    (private / "group").write_bytes(os.fsencode(f"{name}:x:{gid}:\n"))
    options = ["--setenv", "USER", name]
    for file in _ACCOUNT_FILES:
        options += ["--ro-bind", str(private / file), f"/etc/{file}"]
    return options


def _bind_option(mount: Mount) -> list[str]:
    if mount.source == "tmpfs":
        return ["--tmpfs", mount.target]
    if mount.source == "umount":  # removes a site's mount in Enroot; bwrap has no such mounts
        return []
    if mount.writable:
        return ["--bind", mount.source, mount.target]
    return ["--ro-bind", mount.source, mount.target]


def _import_image(pull: Pull, output: Path, private: Path) -> None:
    """Import as Enroot would. A retry with the same `private` reuses the downloaded layers."""
    layout = private / "oci"
    root = private / "root"
    remove_tree(root)
    _download(pull, layout, private)
    unpack = ["umoci", "raw", "unpack", "--rootless", "--image", f"{layout}:base", str(root)]
    process.run(unpack, Cause.IMPORT, "umoci")
    process.run(["chmod", "-R", "u+rwX", root], Cause.IMPORT, "chmod")
    _remove_umoci_traces(root)
    _configure(root, _read_config(layout))
    pack(root, output, LIKE_ENROOT)


def _download(pull: Pull, layout: Path, private: Path) -> None:
    """Copy the image into the OCI layout `layout`, under the tag `base`."""
    auth_file = private / "auth.json"
    auth_file.write_text(_auth_json(pull))
    command = ["skopeo", "--override-arch", docker_arch(pull.arch), "copy"]
    command += ["--quiet", "--remove-signatures", "--authfile", str(auth_file)]
    if pull.plain_http:
        command.append("--src-tls-verify=false")
    command += [f"docker://{pull.image}", f"oci:{layout}:base"]
    env = passed_variables(context.environ(), ["HOME", "XDG_CONFIG_HOME"])
    env |= network_variables()
    env["XDG_DATA_HOME"] = str(private)
    # Without a login in the auth file skopeo tries Docker's, which the registry may have refused.
    env["DOCKER_CONFIG"] = str(private)
    process.run(command, Cause.IMPORT, "skopeo copy", env)


def _auth_json(pull: Pull) -> str:
    registry, _, _ = str(pull.image).partition("/")
    login = {}
    if pull.login:
        user, password = pull.login
        if user == IDENTITY_TOKEN:
            login["identitytoken"] = password
        login["auth"] = base64.b64encode(f"{user}:{password}".encode()).decode()
    return json.dumps({"auths": {registry: login}})


def _read_config(layout: Path) -> ImageConfig:
    def read_blob(digest: str) -> bytes:
        return (layout / "blobs" / digest.replace(":", "/")).read_bytes()

    index = json.loads((layout / "index.json").read_bytes())
    manifest = json.loads(read_blob(index["manifests"][0]["digest"]))
    image = json.loads(read_blob(manifest["config"]["digest"]))
    config = image.get("config") or {}
    return ImageConfig(
        env=dict(line.partition("=")[::2] for line in config.get("Env") or ()),
        directory=config.get("WorkingDir") or "/",
        entrypoint=shlex.join(config.get("Entrypoint") or ()),
        command=shlex.join(config.get("Cmd") or ()),
    )


def _remove_umoci_traces(root: Path) -> None:
    """umoci notes each file's real owner in an xattr, and makes an empty file for each device."""
    for directory, subdirectories, files in os.walk(root):
        for name in (*subdirectories, *files):
            path = f"{directory}/{name}"
            with suppress(OSError):
                os.removexattr(path, "user.rootlesscontainers", follow_symlinks=False)
        if directory == f"{root}/dev":
            for name in files:
                os.unlink(f"{directory}/{name}")


def _configure(root: Path, config: ImageConfig) -> None:
    """Write the files under /etc in which Enroot keeps an image's settings."""
    if (root / "etc").is_symlink():
        raise Failure(
            Cause.IMPORT,
            "the image's /etc is a symbolic link, which Enroot cannot use; choose another base",
        )
    files = {
        "environment": "".join(f"{name}={value}\n" for name, value in config.env.items()),
        "fstab": "",
        "rc.local": "",
        "rc": config.rc_text(),
    }
    (root / "etc").mkdir(exist_ok=True)
    for name, text in files.items():
        path = root / "etc" / name
        path.unlink(missing_ok=True)  # it may be a link to a file of the host
        path.write_text(text)
        path.chmod(0o644)
