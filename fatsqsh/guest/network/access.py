"""What the environment says about reaching a server: logins, proxies and certificates."""

from __future__ import annotations

import ipaddress
import netrc
import os
import re
import sys
from contextlib import suppress
from typing import Mapping
from urllib.parse import urlsplit

# How the host tells a fallback what the build would have used.
LOGIN = "FATSQSH_TARBALL_LOGIN"
TRUSTED = "FATSQSH_TARBALL_CERTIFICATES"
TIMEOUT = "FATSQSH_TARBALL_TIMEOUT"

_BUNDLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_STORES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine
    f"{sys.base_prefix}/ssl/cert.pem",  # conda
)


def trusted_certificates(environ: Mapping[str, str]) -> list[str]:
    """Files and directories of CAs. A bundle that a variable names replaces the system's."""
    paths = _existing([environ.get(name, "") for name in _BUNDLES])
    if not paths:
        paths = _existing(list(_STORES))
    return _existing([*paths, *environ.get("SSL_CERT_DIR", "").split(":")])


def _existing(paths: list[str]) -> list[str]:
    real = [os.path.realpath(path) for path in paths if os.path.exists(path)]
    return list(dict.fromkeys(real))


def netrc_login(host: str, environ: Mapping[str, str], or_default: bool = True) -> str:
    """`user:password` from the file where curl looks, or nothing."""
    home = environ.get("HOME") or os.path.expanduser("~")
    path = os.path.expanduser(environ.get("NETRC") or f"{home}/.netrc")
    with suppress(OSError, netrc.NetrcParseError, UnicodeError):
        entries = netrc.netrc(path).hosts
        entry = entries.get(host)
        if not entry and or_default:
            entry = entries.get("default")
        if entry:
            user, account, password = entry
            return f"{user or account}:{password or ''}"
    return ""


def proxy_for(url: str, environ: Mapping[str, str]) -> str:
    """The URL of the proxy through which `url` is reached, or nothing."""

    def setting(name: str) -> str:
        return environ.get(name) or environ.get(name.upper()) or ""

    parts = urlsplit(url)
    for exception in re.findall(r"[^,\s]+", setting("no_proxy").lower()):
        if _covers(exception, parts.hostname or "", parts.port):
            return ""
    proxy = setting(f"{parts.scheme}_proxy") or setting("all_proxy")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy


def _covers(exception: str, host: str, port: int | None) -> bool:
    """An entry of no_proxy is `*`, a network, or a domain that may have a port."""
    if exception == "*":
        return True
    with suppress(ValueError):
        network = ipaddress.ip_network(exception.strip("[]"), strict=False)
        return ipaddress.ip_address(host) in network
    domain = "." + exception.lstrip("*.")
    return f".{host}".endswith(domain) or f".{host}:{port}".endswith(domain)
