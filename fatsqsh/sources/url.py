"""Tarballs that are downloaded."""

from __future__ import annotations

from typing import NamedTuple
from urllib.parse import urlsplit

from fatsqsh.model.references import Url
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount


class UrlTarball(NamedTuple):
    reference: Url
    request: Request

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        from fatsqsh.guest.download import netrc_login

        login = netrc_login(urlsplit(self.reference.address).hostname or "")
        return {"FATSQSH_TARBALL": self.reference.address, "FATSQSH_TARBALL_LOGIN": login}
