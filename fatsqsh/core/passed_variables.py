"""The caller's variables that a build's steps get: mirrors, proxies and certificates."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Callable, Iterable, Mapping
from urllib.parse import quote, unquote, urlsplit

INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_NO_INDEX")
INDEXES_OF_UV = (
    "UV_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
)
CERTIFICATES = (
    "PIP_CERT",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
)
INSTALLER_FILES = tuple(
    f"{installer}_{setting}"
    for installer in ("PIP", "UV")
    for setting in ("CONSTRAINT", "BUILD_CONSTRAINT", "REQUIREMENT", "OVERRIDE", "CONFIG_FILE")
)
# These name paths and indexes. Even in `pass-env` they are not masked, since logs need them.
PATHS_AND_INDEXES = (*CERTIFICATES, *INDEXES, *INDEXES_OF_UV, *INSTALLER_FILES, "NETRC")
PROXIES = tuple(
    case(f"{kind}_proxy")
    for kind in ("http", "https", "all", "no")
    for case in (str.lower, str.upper)
)
_TIMEOUTS = (
    *("PIP_TIMEOUT", "PIP_DEFAULT_TIMEOUT", "PIP_RETRIES"),
    *("UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES"),
)
# These decide which packages an installer finds, so they count in the key.
CHOOSE_PACKAGES = (*INDEXES, *INDEXES_OF_UV)
_NETWORK_SETTINGS = (*CERTIFICATES, *PROXIES, *_TIMEOUTS, "PIP_TRUSTED_HOST", "UV_INSECURE_HOST")
# The caller's variables that every step gets, without `pass-env`.
PASSED = (*CHOOSE_PACKAGES, *_NETWORK_SETTINGS)
# These decide whether a server answers, not what it gives. Even in `pass-env` they count in no key.
CONNECTION = (*_NETWORK_SETTINGS, "NETRC")
# A recipe's steps get these too, so that no installer asks, refuses or leaves files of its own.
INSTALLER_SETTINGS = {
    "DEBIAN_FRONTEND": "noninteractive",
    "PYTHONNOUSERSITE": "1",
    "PYTHONUNBUFFERED": "1",
    "PIP_USER": "0",
    "PIP_NO_INPUT": "1",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_PROGRESS_BAR": "off",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_BREAK_SYSTEM_PACKAGES": "1",
    "UV_LINK_MODE": "copy",
}


def passed_variables(environ: Mapping[str, str], extra: Iterable[str]) -> dict[str, str]:
    return {name: environ[name] for name in (*PASSED, *extra) if environ.get(name)}


def replace_paths(variables: Mapping[str, str], new_path: Callable[[str], str]) -> dict[str, str]:
    """Replace each existing path that the variables name by `new_path(path)`."""

    def replace(word: str) -> str:
        if word.startswith("file://"):
            path = unquote(word[len("file://") :])
            if os.path.exists(path):
                return "file://" + quote(new_path(path))
        elif os.path.exists(word):
            return new_path(word)
        return word

    replaced = dict(variables)
    for name, value in variables.items():
        if name in (*CERTIFICATES, "NETRC") or (name == "PIP_FIND_LINKS" and os.path.exists(value)):
            replaced[name] = replace(value)
        elif name == "UV_FIND_LINKS":
            replaced[name] = ",".join(map(replace, filter(None, value.split(","))))
        elif name in CHOOSE_PACKAGES and name != "PIP_NO_INDEX":
            replaced[name] = " ".join(map(replace, value.split()))
    return replaced


def move_passwords_to_netrc(env: dict[str, str], netrc: Path) -> None:
    """To build a source package, pip gives another pip the index URLs as visible arguments."""
    logins: dict[str, str] = {}
    for name in INDEXES:
        for url in env.get(name, "").split():
            parts = urlsplit(url)
            if not parts.hostname or not parts.username or not parts.password:
                continue
            user, password = unquote(parts.username), unquote(parts.password)
            login = f"machine {parts.hostname} login {user} password {password}\n"
            # A netrc file holds one login for a host, and old readers know no quoting.
            if (
                not re.search(r"[\s\"'\\#]", user + password)
                and logins.setdefault(parts.hostname, login) == login
            ):
                env[name] = env[name].replace(
                    url, url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
                )
    if logins:
        others = Path(env["NETRC"]).read_text() if os.path.isfile(env.get("NETRC", "")) else ""
        netrc.touch(0o600)
        netrc.write_text(others + "\n" + "".join(logins.values()))
        env["NETRC"] = str(netrc)
