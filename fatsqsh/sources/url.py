"""Tarballs that are downloaded. A hit should not wait for the network's modules to load."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from fatsqsh.model.manifest import Validators
from fatsqsh.model.references import Url
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.validators import PROBE_SECONDS, TARBALL_HAS_CHANGED, ask_briefly, differ
from fatsqsh.support import report


class UrlTarball(NamedTuple):
    reference: Url
    request: Request

    def change_since(self, validators: Validators) -> str:
        if self.request.sha256 or validators.tarball is None:
            return ""
        from fatsqsh.sources.http import probe

        now = ask_briefly(lambda: probe(self.reference, PROBE_SECONDS))
        return TARBALL_HAS_CHANGED if now and differ(validators.tarball, now) else ""

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        from fatsqsh.sources.http import Download

        path = work / "tarball"
        download = Download(self.reference, self.request.settings.network_timeout)
        with report.step("download"):
            download.to(path)
        return Fetched(path, download.digest.hexdigest(), Validators(tarball=download.validators))

    def require_unchanged(self) -> None:
        """The image carries the validators of what was downloaded, so a change is seen later."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        from fatsqsh.guest.download import netrc_login

        login = netrc_login(urlsplit(self.reference.address).hostname or "")
        return {"FATSQSH_TARBALL": self.reference.address, "FATSQSH_TARBALL_LOGIN": login}
