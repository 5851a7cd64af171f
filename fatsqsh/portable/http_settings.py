"""The certificates, logins and proxies that the environment names. It loads no network code."""

from __future__ import annotations

import ipaddress
import netrc
import os
import re
import sys
from contextlib import suppress
from typing import Mapping
from urllib.parse import urlsplit

# The host sets these so that a fallback downloads with the same settings as a build.
LOGIN_VARIABLE = "FATSQSH_TARBALL_LOGIN"
CERTIFICATES_VARIABLE = "FATSQSH_TARBALL_CERTIFICATES"
TIMEOUT_VARIABLE = "FATSQSH_TARBALL_TIMEOUT"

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
    """`user:password` from the netrc file that curl would read, or an empty string."""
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
    """The URL of the proxy for `url`. Empty for a direct connection."""

    def variable(name: str) -> str:
        return environ.get(name) or environ.get(name.upper()) or ""

    parts = urlsplit(url)
    for no_proxy_entry in re.findall(r"[^,\s]+", variable("no_proxy").lower()):
        if _covers(no_proxy_entry, parts.hostname or "", parts.port):
            return ""
    proxy = variable(f"{parts.scheme}_proxy") or variable("all_proxy")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy


def _covers(no_proxy_entry: str, host: str, port: int | None) -> bool:
    """An entry of no_proxy is `*`, a network, or a domain that may have a port."""
    if no_proxy_entry == "*":
        return True
    with suppress(ValueError):
        network = ipaddress.ip_network(no_proxy_entry.strip("[]"), strict=False)
        return ipaddress.ip_address(host) in network
    domain = "." + no_proxy_entry.lstrip("*.")
    return f".{host}".endswith(domain) or f".{host}:{port}".endswith(domain)
