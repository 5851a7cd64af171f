"""Imports a registry image with skopeo and umoci, into the form that `enroot import` gives."""

from __future__ import annotations

import base64
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.guest.variables import passed_variables
from fatsqsh.model.references import docker_arch
from fatsqsh.runtime.mksquashfs import pack
from fatsqsh.runtime.protocol import Pull
from fatsqsh.runtime.registry_access import IDENTITY_TOKEN, network_variables
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.squashfs.options import LIKE_ENROOT
from fatsqsh.support import context, process
from fatsqsh.support.errors import Failure


class _ImageConfig(NamedTuple):
    """The settings of an OCI image that Enroot follows."""

    env: list[str]
    entrypoint: list[str]
    command: list[str]
    working_dir: str


def pull(pull: Pull, output: Path, private: Path) -> None:
    """A further try with the same `private` finds the layers that are already there."""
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
    # Where the file gives no login skopeo looks for Docker's, which the registry may have refused.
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


def _read_config(layout: Path) -> _ImageConfig:
    def read_blob(digest: str) -> bytes:
        return (layout / "blobs" / digest.replace(":", "/")).read_bytes()

    index = json.loads((layout / "index.json").read_bytes())
    manifest = json.loads(read_blob(index["manifests"][0]["digest"]))
    image = json.loads(read_blob(manifest["config"]["digest"]))
    config = image.get("config") or {}
    return _ImageConfig(
        env=config.get("Env") or [],
        entrypoint=config.get("Entrypoint") or [],
        command=config.get("Cmd") or [],
        working_dir=config.get("WorkingDir") or "/",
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


def _configure(root: Path, config: _ImageConfig) -> None:
    """Write the files under /etc in which Enroot keeps an image's settings."""
    if (root / "etc").is_symlink():
        raise Failure(
            Cause.IMPORT,
            "the image's /etc is a symbolic link, which Enroot cannot use; choose another base",
        )
    files = {
        "environment": config.env,
        "fstab": [],
        "rc.local": [],
        "rc": _rc_lines(config),
    }
    (root / "etc").mkdir(exist_ok=True)
    for name, lines in files.items():
        path = root / "etc" / name
        path.unlink(missing_ok=True)  # it may be a link to a file of the host
        path.write_text("".join(f"{line}\n" for line in lines))
        path.chmod(0o644)


def _rc_lines(config: _ImageConfig) -> list[str]:
    """The script that starts a container. pyxis skips the entry point by overwriting rc.local."""
    command = config.command
    if not command and not config.entrypoint:
        command = ["/bin/sh"]
    directory = shlex.quote(config.working_dir)
    return [
        f"mkdir -p {directory} 2>/dev/null",
        f"cd {directory} || exit",
        "[ ! -s /etc/rc.local ] || . /etc/rc.local",
        f'[ "$#" -gt 0 ] || set -- {shlex.join(command)}',
        f'exec {shlex.join(config.entrypoint)} "$@"',
    ]
