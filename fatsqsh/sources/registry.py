"""Asks a registry what a tag points to, which Enroot itself can do only from 4.0 on."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import requests

from fatsqsh.cache.bases import Imports, Tag
from fatsqsh.container.site import IDENTITY_TOKEN, enroot_setting, is_on, network_variables
from fatsqsh.core.causes import Cause
from fatsqsh.core.context import hide
from fatsqsh.core.errors import Failure
from fatsqsh.core.records import parse_json
from fatsqsh.core.references import RegistryImage, docker_arch
from fatsqsh.sources.credentials import Login, find_logins
from fatsqsh.sources.http import Session, basic_auth, explain, status_line

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_DENIED = (401, 403)


class Registry:
    def __init__(
        self, image: RegistryImage, arch: str, timeout: float, wait_if_busy: bool = False
    ) -> None:
        self.image = image
        self.arch = arch
        self.timeout = timeout
        # The login that the registry accepted. Before any request, the first candidate.
        self.login = next(find_logins(image), None)
        self.plain_http = is_on(enroot_setting("ENROOT_ALLOW_HTTP"))
        self._session = Session(network_variables(), timeout, wait_if_busy)
        self._challenge = ""
        self._authorization: dict[str, str] = {}

    def follow_tag(self, imports: Imports) -> str | None:
        """The digest that the tag has now, which is also noted in `imports`.

        An unmoved tag takes only a HEAD, which Docker Hub does not count as a pull.
        """
        last = imports.last_seen()
        listed = self.listed_digest()
        if listed is None or listed != last.listed:
            if listed and last.listed:
                imports.note(Tag(digest=listed))  # the move counts even if the next request fails
            last = self.resolve(listed or self.image.version, known=last.listed)
        imports.note(last)
        return last.digest

    def listed_digest(self) -> str | None:
        """The digest of what the tag names, if the registry tells it to a HEAD request."""
        with self._asking():
            response = self._authorized("HEAD", f"manifests/{self.image.version}")
            if response.status_code in _DENIED or _is_busy(response):
                _require_success(response)
        listed = response.headers.get("Docker-Content-Digest", "")
        return listed if response.ok and _DIGEST.fullmatch(listed) else None

    def resolve(self, version: str, known: str | None = None) -> Tag:
        """Read the manifest of a tag or a digest, and choose the image for our architecture."""
        with self._asking():
            response = self._get(f"manifests/{version}")
            listed = version
            if not _DIGEST.fullmatch(version):
                listed = f"sha256:{hashlib.sha256(response.content).hexdigest()}"
            offered = self._digests_by_architecture(response.json(), listed, known)
        wanted = docker_arch(self.arch)
        if wanted not in offered:
            raise Failure(
                Cause.ARCHITECTURE,
                f"the base {self.image} is for {', '.join(offered)}, "
                f"not the architecture {wanted}; choose another",
            )
        return Tag(offered[wanted], listed)

    def configuration(self, digest: str) -> Mapping[str, Any]:
        """The settings of the image that has this digest, such as "Env" and "User"."""
        with self._asking():
            manifest = self._get(f"manifests/{digest}").json()
            return dict(
                self._get(f"blobs/{manifest['config']['digest']}").json().get("config") or {}
            )

    def needs_a_login(self) -> bool:
        """Whether the image is refused to a caller who has none. True if that is not known."""
        if self.login is None:
            return False
        authorization = self._authorization
        try:
            with self._asking():
                self._authorization = self._authorization_for(None)
                return not self._request("HEAD", f"manifests/{self.image.version}").ok
        except Failure:
            return True
        finally:
            self._authorization = authorization

    def access_token(self) -> str:
        """Get a fresh token for the login, since tokens last only minutes. "" on failure."""
        with suppress(OSError), self._session:
            return self._ask_for_token(self.login)
        return ""

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turns whatever goes wrong between us and the registry into a Failure."""
        garbled = f"the registry's answer for {self.image} is not an image manifest"
        try:
            with self._session:
                yield
        except requests.JSONDecodeError:
            raise Failure(Cause.REGISTRY, garbled) from None
        except OSError as error:
            message = f"cannot ask the registry for {self.image}: {explain(error)}"
            raise Failure(Cause.REGISTRY, message) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(Cause.REGISTRY, garbled) from None

    def _digests_by_architecture(
        self, manifest: Mapping[str, Any], listed: str, known: str | None
    ) -> dict[str, str]:
        if "manifests" not in manifest:
            if listed == known:  # its architecture was checked when it was recorded
                return {docker_arch(self.arch): listed}
            config = self._get(f"blobs/{manifest['config']['digest']}").json()
            architecture = config.get("architecture") or docker_arch(self.arch)
            return {architecture: listed}
        digests: dict[str, str] = {}
        for entry in manifest["manifests"]:
            platform = entry.get("platform", {})
            if platform.get("os", "linux") == "linux":
                digests.setdefault(platform.get("architecture", "unknown"), str(entry["digest"]))
        return digests

    def _get(self, path: str) -> requests.Response:
        response = self._authorized("GET", path)
        _require_success(response)
        return response

    def _authorized(self, method: str, path: str) -> requests.Response:
        response = None
        try:
            response = self._request(method, path)
        except requests.exceptions.SSLError:
            # Like Docker, allow plain HTTP for a registry on this machine.
            if self.plain_http or not _LOOPBACK.fullmatch(self.image.host):
                raise
        if response is None:  # outside the handler, or a failure here would be blamed on TLS
            self.plain_http = True
            response = self._request(method, path)
        if response.status_code == 401:
            self._challenge = response.headers.get("WWW-Authenticate", "")
            response = self._request_with_each_login(method, path)
        return response

    def _request_with_each_login(self, method: str, path: str) -> requests.Response:
        """Try each login and then none, so that an expired login cannot block a public image."""
        for login in chain(find_logins(self.image), [None]):
            self._authorization = self._authorization_for(login)
            response = self._request(method, path)
            if response.status_code not in _DENIED:
                self.login = login
                break
        return response

    def _authorization_for(self, login: Login | None) -> dict[str, str]:
        if not self._challenge.lower().startswith("bearer"):
            return _basic(login)
        if token := self._ask_for_token(login):
            return {"Authorization": f"Bearer {token}"}
        return {}

    def _ask_for_token(self, login: Login | None) -> str:
        """Get a bearer token, or "" if the login is refused."""
        fields = dict(re.findall(r'(\w+)="([^"]*)"', self._challenge))
        realm = fields.get("realm")
        if not realm:
            return ""
        query = {"scope": fields.get("scope", f"repository:{self.image.repository}:pull")}
        if "service" in fields:
            query["service"] = fields["service"]
        if login and login.user == IDENTITY_TOKEN:
            query["grant_type"] = "refresh_token"
            query["refresh_token"] = login.password
            query["client_id"] = "fatsqsh"
            response = self._session.post(realm, data=query)
        else:
            response = self._session.get(realm, headers=_basic(login), params=query)
        if _is_busy(response):
            _require_success(response)
        answer = parse_json(response.content)
        token = str(answer.get("token") or answer.get("access_token") or "")
        hide(token)
        return token

    def _request(self, method: str, path: str) -> requests.Response:
        scheme = "https"
        if self.plain_http:
            scheme = "http"
        url = f"{scheme}://{self.image.host}/v2/{self.image.repository}/{path}"
        headers = {"Accept": ", ".join(_MANIFEST_TYPES), **self._authorization}
        return self._session.request(method, url, headers=headers)


def _basic(login: Login | None) -> dict[str, str]:
    if not login:
        return {}
    return basic_auth(f"{login.user}:{login.password}")


def _is_busy(response: requests.Response) -> bool:
    return response.status_code == 429 or response.status_code >= 500


def _require_success(response: requests.Response) -> None:
    if response.ok:
        return
    status = status_line(response.raw)
    if response.status_code in _DENIED:
        problem = "access denied; put a login in Enroot's .credentials, or run `skopeo login`"
    elif response.status_code == 429:
        problem = f"{status}; its rate limit is reached, so log in or try again later"
    elif _is_busy(response):
        problem = f"{status}; try again later"
    else:
        problem = f"{status}; check the name and the tag"
    raise requests.HTTPError(problem)
