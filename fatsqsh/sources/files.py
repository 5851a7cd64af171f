"""Bases and tarballs that are local files, and tarballs at a URL.

Network modules are imported inside functions, so that a hit does not spend time loading them.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import TarballValidators, Validators
from fatsqsh.core.references import LocalFile, Url
from fatsqsh.core.request import Request
from fatsqsh.sources.changes import Question, tarball_change
from fatsqsh.sources.source import Fetched


class LocalBase(NamedTuple):
    reference: LocalFile

    def change_since(self, validators: Validators) -> str:
        return ""  # a changed file has a new key

    def fetch(self, work: Path) -> Fetched:
        # A fallback's node may see another file than the caller did, and that has other layers.
        return Fetched(Path(self.reference.path), LocalFile.at(self.reference.path).identity())

    def require_unchanged(self) -> None:
        _require_unchanged(self.reference)


class LocalTarball(NamedTuple):
    reference: LocalFile
    request: Request

    def change_since(self, validators: Validators) -> str:
        """Needed only with --tarball-id. Otherwise a changed file has a new key."""
        if self.request.sha256 or validators.tarball is None:
            return ""
        read = partial(Question(self.request.settings).read, self._sha256)
        return tarball_change(self.request, validators.tarball, self._validators(), read)

    def fetch(self, work: Path) -> Fetched:
        sha256 = self._sha256()
        validators = replace(self._validators(), sha256=sha256)
        return Fetched(Path(self.reference.path), sha256, Validators(tarball=validators))

    def require_unchanged(self) -> None:
        _require_unchanged(self.reference)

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


class UrlTarball(NamedTuple):
    reference: Url
    request: Request

    def change_since(self, validators: Validators) -> str:
        if self.request.sha256 or validators.tarball is None:
            return ""
        if self.request.settings.offline:
            return tarball_change(self.request, validators.tarball, TarballValidators())
        from fatsqsh.sources.download import probe_url

        question = Question(self.request.settings)
        probe = partial(probe_url, self.reference, question.seconds)
        now = question.ask(self.reference, probe) or TarballValidators()

        def read_sha256() -> str | None:
            if not now.etag and not now.modified:
                problem = f"{self.reference} has neither an ETag nor a date"
                report.note(f"{problem}, so its contents are compared; --sha256 saves that")
            return question.read(self._sha256)

        return tarball_change(self.request, validators.tarball, now, read_sha256)

    def fetch(self, work: Path) -> Fetched:
        from fatsqsh.sources.download import download_url

        path = work / "tarball"
        with report.step("download"), path.open("wb") as file:
            validators = download_url(self.reference, self.request.settings.network_timeout, file)
        return Fetched(path, validators.sha256, Validators(tarball=validators))

    def require_unchanged(self) -> None:
        """The image carries the validators of what was downloaded, so a change is seen later."""

    def _sha256(self) -> str:
        from fatsqsh.sources.download import download_url

        timeout = self.request.settings.network_timeout
        return download_url(self.reference, timeout, file=None).sha256 or ""
