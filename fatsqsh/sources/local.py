"""Bases and tarballs that are files on this node."""

from __future__ import annotations

from typing import NamedTuple

from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request
from fatsqsh.runtime.host_mounts import mount_path
from fatsqsh.runtime.protocol import Mount


class LocalTarball(NamedTuple):
    reference: LocalFile
    request: Request

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        if self.reference.is_missing:  # a mount of it would keep the container from starting
            return {"FATSQSH_TARBALL": self.reference.path}
        return {"FATSQSH_TARBALL": mount_path(self.reference.path, mounts)}
