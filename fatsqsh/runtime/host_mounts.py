"""Lends a container the host's files that the installer's variables name, such as CA bundles."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.variables import (
    lend_paths,
    passed_variables,
)
from fatsqsh.runtime.protocol import Mount
from fatsqsh.runtime.site import site_variables
from fatsqsh.support import context, process


def installer_variables(pass_env: Collection[str]) -> dict[str, str]:
    """The caller's, and below them those that the site gives every container."""
    variables = passed_variables(site_variables(), pass_env)
    return variables | passed_variables(context.environ(), pass_env)


def mount_variables(pass_env: Collection[str]) -> tuple[dict[str, str], list[Mount]]:
    """The installer's variables, with host paths as the container sees them, and those mounts."""
    variables = installer_variables(pass_env)
    mounts: list[Mount] = []
    lent = lend_paths(variables, lambda path: mount_path(path, mounts))
    return lent, mounts


def mount_path(path: str, mounts: list[Mount]) -> str:
    """Add a mount that shows `path`, and return its place in the container.

    pyxis splits a mount at commas and colons and has a shell read it, so such a path is reached
    through an ancestor.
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
