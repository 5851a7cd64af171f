"""A container's environment: the caller's mirrors and logins, and the image's start-up script."""

from __future__ import annotations

import os
import re
from typing import Callable, Iterable, Mapping
from urllib.parse import quote, unquote

from fatsqsh.portable.constants import HEADER_VARIABLE
from fatsqsh.portable.errors import Cause, InstallError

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
_TIMEOUTS = ("PIP_TIMEOUT", "PIP_DEFAULT_TIMEOUT", "PIP_RETRIES", "UV_HTTP_TIMEOUT")
# These decide which packages an installer finds, so they count in the key.
CHOOSE_PACKAGES = (*INDEXES, *INDEXES_OF_UV)
_NETWORK_SETTINGS = (*CERTIFICATES, *PROXIES, *_TIMEOUTS, "PIP_TRUSTED_HOST", "UV_INSECURE_HOST")
# The caller's variables that every step gets, without `pass-env`.
PASSED = (*CHOOSE_PACKAGES, *_NETWORK_SETTINGS)
# These decide whether a server answers, not what it gives. Even in `pass-env` they count in no key.
CONNECTION = (*_NETWORK_SETTINGS, "NETRC")

_HEADER = re.compile(r"([A-Za-z0-9_-]+):[ \t]*([!-~][ -~]*)")

# Enroot reads /etc/environment as text, not as shell, and strips one pair of quotes. It
# replaces ${NAME} by the caller's value, so one at the start of a line is empty here.
_ENVIRONMENT = r"""
unset LC_ALL
export HOME="${HOME:-/root}" USER=root
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
[ -r /etc/environment ] && while read -r line || [ -n "$line" ]; do
    while [ "$line" != "${line#\$\{*\}}" ]; do line=${line#*\}}; done
    name=${line%%=*} value=${line#*=}
    case $name in "$line" | '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    case $value in [\"\']*[\"\']) value=${value#?} value=${value%?} ;; esac
    export "$name=$value"
done </etc/environment
unset name value line
"""
# Enroot starts a login shell, so we do too: the image's profile may replace PATH, and so decide
# which Python gets the packages.
_LOGIN = """
shell=/bin/sh
[ -r /etc/passwd ] && while IFS=: read -r _ _ id _ _ _ program; do
    [ "$id" = 0 ] && [ -x "$program" ] && shell=$program && break
done </etc/passwd
exec "${SHELL:-$shell}" -l -c "$0" fatsqsh "$@"
"""
_NO_LOGIN = 'exec /bin/sh -c "$0" fatsqsh "$@"'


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


def origin_headers(environ: Mapping[str, str]) -> dict[str, str]:
    """The header that the user has set for the tarball's server, if any."""
    text = environ.get(HEADER_VARIABLE, "").strip()
    if not text:
        return {}
    header = _HEADER.fullmatch(text)
    if not header:
        example = "Authorization: Bearer TOKEN"
        message = f"{HEADER_VARIABLE} must be one line of ASCII, such as '{example}'"
        raise InstallError(Cause.USAGE, message)
    return {header[1]: header[2]}


def header_secrets(environ: Mapping[str, str]) -> list[str]:
    """The header's value, and also the bare token, which a server may quote without "Bearer"."""
    secrets = []
    for value in origin_headers(environ).values():
        secrets += [value, value.split(maxsplit=1)[-1]]
    return secrets


def start_command(script: str, login_shell: bool) -> list[str]:
    """A command that runs `script` as Enroot would. Appended words are the script's arguments."""
    if login_shell:
        return ["/bin/sh", "-c", _ENVIRONMENT + _LOGIN, script]
    return ["/bin/sh", "-c", _ENVIRONMENT + _NO_LOGIN, script]
