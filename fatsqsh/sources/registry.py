"""Asks a registry what a tag points to. Enroot can do that only from 4.0 on, and both runtimes must agree."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from typing import Any

import requests

from fatsqsh.guest.errors import Cause
from fatsqsh.model.references import RegistryImage, docker_arch
from fatsqsh.runtime.site import enroot_setting, is_on
from fatsqsh.sources.credentials import find_login
from fatsqsh.sources.http import NETWORK_ERRORS, explain, new_session
from fatsqsh.support.errors import Failure
from fatsqsh.support.masking import hide

_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.index.v1",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.list.v2",
        "docker.distribution.manifest.v2",
    )
)


class Registry:
    def __init__(self, image: RegistryImage, arch: str, timeout: float) -> None:
        self.image, self.arch, self.timeout = image, arch, timeout
        self.login = find_login(image)
        self.plain_http = is_on(enroot_setting("ENROOT_ALLOW_HTTP"))
        self._session = new_session()
        self._auth: Any = lambda request: request  # keeps requests from looking in .netrc

    def digest(self) -> str:
        """The digest of the image's manifest for our architecture."""
        wanted = docker_arch(self.arch)
        try:
            with self._session:
                response = self._get(f"manifests/{self.image.version}")
                manifest = response.json()
                if "manifests" in manifest:
                    offered = {
                        entry.get("platform", {}).get("architecture", "unknown"): str(
                            entry["digest"]
                        )
                        for entry in reversed(manifest["manifests"])
                        if entry.get("platform", {}).get("os", "linux") == "linux"
                    }
                else:
                    config = self._get(f"blobs/{manifest['config']['digest']}").json()
                    digest = f"sha256:{hashlib.sha256(response.content).hexdigest()}"
                    offered = {config.get("architecture") or wanted: digest}
        except (*NETWORK_ERRORS, OSError) as error:
            raise Failure(
                Cause.REGISTRY, f"cannot ask the registry for {self.image}: {explain(error)}"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(
                Cause.REGISTRY, f"the registry's answer for {self.image} is not an image manifest"
            ) from None
        if wanted not in offered:
            raise Failure(
                Cause.ARCHITECTURE,
                f"the base {self.image} is for {', '.join(offered)}, not the architecture {wanted}; choose another",
            )
        return offered[wanted]

    def _get(self, path: str) -> requests.Response:
        try:
            response = self._request(path)
        except requests.exceptions.SSLError:
            # Like Docker, allow plain HTTP for a registry on this machine.
            if self.plain_http or not re.fullmatch(
                r"(localhost|127(\.\d+){3})(:\d+)?", self.image.host
            ):
                raise
            self.plain_http = True
            response = self._request(path)
        if response.status_code == 401:
            self._authenticate(response.headers.get("WWW-Authenticate", ""))
            response = self._request(path)
        if response.status_code in (401, 403):
            raise requests.HTTPError(
                "access denied; put a login in Enroot's .credentials, or run `skopeo login`"
            )
        if not response.ok:
            raise requests.HTTPError(
                f"HTTP {response.status_code} {response.reason}; check the name and the tag"
            )
        return response

    def _request(self, path: str) -> requests.Response:
        url = f"{'http' if self.plain_http else 'https'}://{self.image.host}/v2/{self.image.repository}/{path}"
        return self._session.get(
            url, headers={"Accept": _MANIFESTS}, auth=self._auth, timeout=self.timeout
        )

    def _authenticate(self, challenge: str) -> None:
        self._auth = self.login or self._auth
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            return
        realm = fields.pop("realm")
        fields.setdefault("scope", f"repository:{self.image.repository}:pull")
        with suppress(ValueError):
            answer = self._session.get(
                realm, params=fields, auth=self._auth, timeout=self.timeout
            ).json()
            token = answer.get("token") or answer.get("access_token") or ""
            hide(token)

            def bearer(request: requests.PreparedRequest) -> requests.PreparedRequest:
                request.headers["Authorization"] = f"Bearer {token}"
                return request

            self._auth = bearer
