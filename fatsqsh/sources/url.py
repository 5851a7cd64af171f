"""Tarballs that are downloaded. A hit should not wait for the network's modules to load."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from fatsqsh.guest.source_variables import HEADER_VARIABLE
from fatsqsh.model.manifest import TarballValidators, Validators
from fatsqsh.model.references import Url
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.validators import PROBE_SECONDS, ask_briefly, tarball_change
from fatsqsh.support import context, report


class UrlTarball(NamedTuple):
    reference: Url
    request: Request

    def change_since(self, validators: Validators) -> str:
        if self.request.sha256 or validators.tarball is None:
            return ""
        from fatsqsh.sources.http import probe

        now = ask_briefly(lambda: probe(self.reference, PROBE_SECONDS)) or TarballValidators()
        return tarball_change(self.request, validators.tarball, now, self._sha256)

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        path = work / "tarball"
        return self.download(path, path.open("wb"))

    def download(self, path: Path, file: BinaryIO) -> Fetched:
        """`file` writes to `path`, and is closed afterwards."""
        from fatsqsh.sources.http import download

        with report.step("download"), file:
            validators = download(self.reference, self.request.settings.network_timeout, file)
        return Fetched(path, validators.sha256, Validators(tarball=validators))

    def require_unchanged(self) -> None:
        """The image carries the validators of what was downloaded, so a change is seen later."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        from fatsqsh.guest.network import access
        from fatsqsh.runtime.host_mounts import mount_path

        host = urlsplit(self.reference.address).hostname or ""
        certificates = access.trusted_certificates(context.environ())
        return {
            "FATSQSH_TARBALL": self.reference.address,
            access.LOGIN: access.netrc_login(host, context.environ()),
            HEADER_VARIABLE: context.environ().get(HEADER_VARIABLE, ""),
            access.TRUSTED: "\n".join(mount_path(path, mounts) for path in certificates),
            access.TIMEOUT: str(self.request.settings.network_timeout),
        }

    def _sha256(self) -> str:
        from fatsqsh.sources.http import download

        timeout = self.request.settings.network_timeout
        return download(self.reference, timeout, file=None).sha256 or ""
