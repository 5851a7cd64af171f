"""Lends a container the host's files that the installer's variables name: CA bundles, wheel directories, .netrc."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from urllib.parse import quote, unquote

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.variables import CERTIFICATES, INDEXES, INDEXES_OF_UV, passed_variables
from fatsqsh.runtime.protocol import Mount
from fatsqsh.support import context, process
from fatsqsh.support.masking import hide, hide_passwords


def mount_variables(pass_env: Collection[str]) -> tuple[dict[str, str], list[Mount]]:
    """The installer's variables with each host path replaced by where the container sees it, and those mounts."""
    variables = passed_variables(context.environ(), pass_env)
    mounts: list[Mount] = []

    def lend(word: str) -> str:
        scheme = "file://" if word.startswith("file://") else ""
        path = unquote(word.removeprefix(scheme)) if scheme else word
        if not os.path.exists(path):
            return word
        inside = mount_path(path, mounts)
        return scheme + (quote(inside) if scheme else inside)

    for name, value in variables.items():
        hide_passwords(value)
        if name in (*CERTIFICATES, "NETRC") or (name == "PIP_FIND_LINKS" and os.path.exists(value)):
            variables[name] = lend(value)
        elif name in (*INDEXES, *INDEXES_OF_UV) and name != "PIP_NO_INDEX":
            separator = "," if name == "UV_FIND_LINKS" else " "
            variables[name] = separator.join(lend(word) for word in value.split(separator) if word)
        elif name in pass_env:
            hide(value)
    return variables, mounts


def mount_path(path: str, mounts: list[Mount]) -> str:
    """Add a mount that shows `path`, and return its place in the container.

    pyxis splits a mount at commas and colons and has a shell read it, so such a path is reached through an ancestor.
    """
    source = real = os.path.realpath(path)
    while re.search(r'[,:$`"]', source):
        source = os.path.dirname(source)
    if source not in (mount.source for mount in mounts):
        mounts.append(Mount(source, f"{HOST_MOUNT_DIR}/host-{len(mounts)}"))
    target = next(mount.target for mount in mounts if mount.source == source)
    return os.path.normpath(f"{target}/{os.path.relpath(real, source)}")


def host_uv() -> list[Mount]:
    """uv is one self-contained file, so mounting it saves the container a download."""
    program = process.which("uv")
    if program is None:
        return []
    return [Mount(os.path.realpath(program), f"{HOST_MOUNT_DIR}/uv")]
