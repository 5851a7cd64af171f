"""The installer's environment: the image's own variables, and the caller's that name mirrors."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, Mapping
from urllib.parse import quote, unquote, urlsplit

from fatsqsh.guest.common import NEVER_PASSED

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
PROXIES = tuple(
    case(f"{kind}_proxy")
    for kind in ("http", "https", "all", "no")
    for case in (str.lower, str.upper)
)
PATIENCE = ("PIP_TIMEOUT", "PIP_DEFAULT_TIMEOUT", "PIP_RETRIES", "UV_HTTP_TIMEOUT")
PASSED = (
    *INDEXES,
    *INDEXES_OF_UV,
    *CERTIFICATES,
    *PROXIES,
    *PATIENCE,
    "PIP_TRUSTED_HOST",
    "UV_INSECURE_HOST",
)


def passed_variables(environ: Mapping[str, str], extra: Iterable[str]) -> dict[str, str]:
    return {name: environ[name] for name in (*PASSED, *extra) if environ.get(name)}


def lend_paths(variables: Mapping[str, str], lend: Callable[[str], str]) -> dict[str, str]:
    """Replace each existing path that the variables name by what `lend` returns for it."""

    def replace(word: str) -> str:
        if word.startswith("file://"):
            path = unquote(word[len("file://") :])
            if os.path.exists(path):
                return "file://" + quote(lend(path))
        elif os.path.exists(word):
            return lend(word)
        return word

    lent = dict(variables)
    for name, value in variables.items():
        if name in (*CERTIFICATES, "NETRC") or (name == "PIP_FIND_LINKS" and os.path.exists(value)):
            lent[name] = replace(value)
        elif name == "UV_FIND_LINKS":
            lent[name] = ",".join(map(replace, filter(None, value.split(","))))
        elif name in (*INDEXES, *INDEXES_OF_UV) and name != "PIP_NO_INDEX":
            lent[name] = " ".join(map(replace, value.split()))
    return lent


def installer_environment(passed: Mapping[str, str], scratch: Path) -> dict[str, str]:
    names = ["PATH", "HOME", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
    with suppress(OSError):
        names += re.findall(
            r"^\s*(\w+)=", Path("/etc/environment").read_text("utf-8", "replace"), re.MULTILINE
        )
    env = {name: os.environ[name] for name in names if name in os.environ}
    # It would have every bash script run the image's start-up, which may write files for this host.
    env.pop("BASH_ENV", None)
    env.update(passed)
    for name in CERTIFICATES:
        if name in env and not os.path.exists(env[name]):
            print(f"fatsqsh: {name} is not in the container; using the image's certificates")
            del env[name]
    (scratch / "tmp").mkdir(exist_ok=True)
    # apt cannot become its sandbox user where only one user is mapped.
    (scratch / "apt.conf").write_text('APT::Sandbox::User "root";\n')
    env.setdefault("APT_CONFIG", str(scratch / "apt.conf"))
    env.setdefault("LANG", "C.UTF-8")
    env.update(
        TMPDIR=str(scratch / "tmp"),
        DEBIAN_FRONTEND="noninteractive",
        PYTHONNOUSERSITE="1",
        PYTHONUNBUFFERED="1",
        PIP_USER="0",
        PIP_NO_INPUT="1",
        PIP_NO_CACHE_DIR="1",
        PIP_PROGRESS_BAR="off",
        PIP_BREAK_SYSTEM_PACKAGES="1",
        PIP_ROOT_USER_ACTION="ignore",
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        UV_BREAK_SYSTEM_PACKAGES="1",
        UV_CACHE_DIR=str(scratch / "uv-cache"),
        UV_LINK_MODE="copy",
    )
    move_passwords_to_netrc(env, scratch / "netrc")
    return {name: value for name, value in env.items() if not name.startswith(NEVER_PASSED)}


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
