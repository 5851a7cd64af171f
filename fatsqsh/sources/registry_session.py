"""A session of requests that reaches registries as Enroot does."""

from __future__ import annotations

from typing import Any

import requests
from requests.adapters import HTTPAdapter

from fatsqsh.guest.network.access import proxy_for, trusted_certificates
from fatsqsh.guest.network.connection import tls_context
from fatsqsh.runtime.registry_access import network_variables
from fatsqsh.support.masking import mask
from fatsqsh.support.version import __version__


class _Adapter(HTTPAdapter):
    """By itself requests knows neither Enroot's settings nor the system's certificates."""

    def __init__(self) -> None:
        self._variables = network_variables()
        self._tls = tls_context(trusted_certificates(self._variables))
        super().__init__()

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, {**pool, "ssl_context": self._tls}

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> Any:
        options["proxies"] = {}
        if proxy := proxy_for(request.url or "", self._variables):
            options["proxies"] = {"all": proxy}
        return super().send(request, *arguments, **options)


def new_session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # or a login in ~/.netrc would replace the registry's token
    session.headers["User-Agent"] = f"fatsqsh/{__version__}"
    adapter = _Adapter()
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session


def explain(error: Exception) -> str:
    """The innermost cause, which is the readable one."""
    inner = error.__cause__ or error.__context__
    if isinstance(inner, Exception):
        return explain(inner)
    return mask(str(error) or type(error).__name__)
