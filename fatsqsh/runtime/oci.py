"""Imports a registry image with skopeo and umoci, into the form that `enroot import` gives."""

from __future__ import annotations

import base64
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from fatsqsh.guest.errors import Cause
from fatsqsh.guest.variables import passed_variables
from fatsqsh.model.references import docker_arch
from fatsqsh.runtime.mksquashfs import pack
from fatsqsh.runtime.protocol import Pull
from fatsqsh.squashfs.options import LIKE_ENROOT
from fatsqsh.support import context, process
from fatsqsh.support.errors import Failure


def pull(pull: Pull, output: Path, private: Path) -> None:
    layout, root, auth = private / "oci", private / "root", private / "auth.json"
    login = {"auth": base64.b64encode(":".join(pull.login).encode()).decode()} if pull.login else {}
    auth.write_text(json.dumps({"auths": {str(pull.image).partition("/")[0]: login}}))
    command = [
        "skopeo",
        "--override-arch",
        docker_arch(pull.arch),
        "copy",
        "--quiet",
        "--remove-signatures",
    ]
    command += ["--authfile", str(auth), *(["--src-tls-verify=false"] if pull.plain_http else [])]
    env = passed_variables(context.environ(), ["HOME", "XDG_CONFIG_HOME"]) | {
        "XDG_DATA_HOME": str(private)
    }
    process.run(
        [*command, f"docker://{pull.image}", f"oci:{layout}:base"], Cause.IMPORT, "skopeo copy", env
    )
    process.run(
        ["umoci", "raw", "unpack", "--rootless", "--image", f"{layout}:base", root],
        Cause.IMPORT,
        "umoci",
    )
    process.run(["chmod", "-R", "u+rwX", root], Cause.IMPORT, "chmod")
    _tidy(root)
    _configure(root, _image_config(layout))
    pack(root, output, LIKE_ENROOT)


def _image_config(layout: Path) -> dict[str, Any]:
    def blob(descriptor: dict[str, str]) -> Any:
        return json.loads((layout / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes())

    manifest = blob(json.loads((layout / "index.json").read_bytes())["manifests"][0])
    return blob(manifest["config"]).get("config") or {}


def _tidy(root: Path) -> None:
    """umoci notes each file's real owner in an xattr, and makes an empty file for each device node."""
    for directory, subdirectories, files in os.walk(root):
        for name in (*subdirectories, *files):
            with suppress(OSError):
                os.removexattr(
                    f"{directory}/{name}", "user.rootlesscontainers", follow_symlinks=False
                )
        for name in files if directory == f"{root}/dev" else []:
            os.unlink(f"{directory}/{name}")


def _configure(root: Path, config: dict[str, Any]) -> None:
    """Enroot keeps an image's settings in files. pyxis overwrites rc.local to skip the entry point."""
    if (root / "etc").is_symlink():
        raise Failure(
            Cause.IMPORT,
            "the image's /etc is a symbolic link, which Enroot cannot use; choose another base",
        )
    entrypoint = config.get("Entrypoint") or []
    command = config.get("Cmd") or ([] if entrypoint else ["/bin/sh"])
    directory = shlex.quote(config.get("WorkingDir") or "/")
    files = {
        "environment": config.get("Env") or [],
        "fstab": [],
        "rc.local": [],
        "rc": [
            f"mkdir -p {directory} 2>/dev/null",
            f"cd {directory} || exit",
            "[ ! -s /etc/rc.local ] || . /etc/rc.local",
            f'[ "$#" -gt 0 ] || set -- {shlex.join(command)}',
            f'exec {shlex.join(entrypoint)} "$@"',
        ],
    }
    (root / "etc").mkdir(exist_ok=True)
    for name, lines in files.items():
        path = root / "etc" / name
        path.unlink(missing_ok=True)  # it may be a link to a file of the host
        path.write_text("".join(f"{line}\n" for line in lines))
        path.chmod(0o644)
