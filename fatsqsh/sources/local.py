"""Bases and tarballs that are files on this node."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import TarballValidators, Validators
from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.validators import tarball_change
from fatsqsh.support.errors import Failure


class LocalBase(NamedTuple):
    reference: LocalFile

    def change_since(self, validators: Validators) -> str:
        return ""  # a changed file has a new key

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        return Fetched(Path(self.reference.path), self.reference.identity())

    def require_unchanged(self) -> None:
        _require_unchanged(self.reference)

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        return {"FATSQSH_IMAGE": self.reference.path}


class LocalTarball(NamedTuple):
    reference: LocalFile
    request: Request

    def change_since(self, validators: Validators) -> str:
        """This matters only with --tarball-id. Otherwise a changed file has a new key."""
        if self.request.sha256 or validators.tarball is None:
            return ""
        return tarball_change(self.request, validators.tarball, self._validators(), self._sha256)

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        sha256 = self._sha256()
        validators = self._validators()._replace(sha256=sha256)
        return Fetched(Path(self.reference.path), sha256, Validators(tarball=validators))

    def require_unchanged(self) -> None:
        _require_unchanged(self.reference)

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        from fatsqsh.runtime.host_mounts import mount_path

        if self.reference.is_missing:  # a mount of it would keep the container from starting
            return {"FATSQSH_TARBALL": self.reference.path}
        return {"FATSQSH_TARBALL": mount_path(self.reference.path, mounts)}

    def _sha256(self) -> str:
        from fatsqsh.cache.checksum import hash_range

        path = Path(self.reference.path)
        if path.is_dir():
            message = f"the tarball {path} is a directory; pass it as --source, not --tarball"
            raise Failure(Cause.DOWNLOAD, message)
        if not path.is_file():
            message = f"the tarball {path} does not exist or is not a file; check --tarball"
            raise Failure(Cause.DOWNLOAD, message)
        with open(path, "rb") as file:
            return hash_range(file.fileno(), 0, path.stat().st_size).sha256

    def _validators(self) -> TarballValidators:
        state = self.reference.state
        if state is None:
            return TarballValidators()
        return TarballValidators(self.reference.path, size=state.size, modified=state.mtime)


def _require_unchanged(file: LocalFile) -> None:
    if LocalFile.at(file.path) != file:
        message = f"{file} changed during the build; try again once it is complete"
        raise Failure(Cause.CHANGED, message)
