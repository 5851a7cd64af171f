"""Finds a registry's logins where users of Enroot, skopeo, podman and Docker keep them."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fatsqsh.container.site import IDENTITY_TOKEN, enroot_setting
from fatsqsh.core import context, process
from fatsqsh.core.context import hide
from fatsqsh.core.records import Record, from_json, parse_json
from fatsqsh.core.references import DOCKER_HUB, DOCKER_HUB_NAMES, RegistryImage

_NETRC_WORD = re.compile(r'"(?P<quoted>(?:[^"\\]|\\.)*)"|\S+')
_NETRC_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class Login(NamedTuple):
    user: str
    password: str


# The next three records use the field names of Docker's JSON, where null stands for empty.
class _Auth(Record):
    auth: str | None = None  # user:password in base64
    identitytoken: str | None = None


class _DockerConfig(Record):
    auths: Mapping[str, _Auth] | None = None
    credHelpers: Mapping[str, str] | None = None
    credsStore: str | None = None


class _HelperAnswer(Record):
    Username: str = ""
    Secret: str = ""


def find_logins(image: RegistryImage) -> Iterator[Login]:
    """Yield the logins in the order to try them, looking each up only when it is needed."""
    for login in chain(_enroot_logins(image), _container_logins(image)):
        if image.user in ("", login.user):
            hide(login.password)
            yield login


def _enroot_logins(image: RegistryImage) -> Iterator[Login]:
    directory = enroot_setting("ENROOT_CONFIG_PATH") or f"{_config_home()}/enroot"
    hosts = [image.host, image.host.partition(":")[0]]
    if image.host == DOCKER_HUB:
        hosts = [*DOCKER_HUB_NAMES, "auth.docker.io"]
    for entry in _netrc_entries(_read(f"{directory}/.credentials")):
        if entry.get("machine") not in hosts or "login" not in entry:
            continue
        if "password" in entry:
            yield Login(entry["login"], entry["password"])
        elif "expression" in entry:
            echo = process.capture(["sh"], context.environ(), f"echo {entry['expression']}")
            yield Login(entry["login"], echo.stdout.strip())


def _netrc_entries(text: str) -> list[dict[str, str]]:
    """Each entry's values by keyword, as curl reads them.

    Enroot has a shell expand the rest of a line whose password starts with $, as in $TOKEN or
    $(aws ecr get-login-password). Such a password is given as "expression".
    """
    entries: list[dict[str, str]] = [{}]
    keyword = ""
    for line in text.splitlines():
        for word in _NETRC_WORD.finditer(line):
            if keyword == "password" and word[0].startswith("$"):
                entries[-1]["expression"] = line[word.start() :]
                keyword = ""
                break
            if keyword:
                entries[-1][keyword] = _unquote(word)
                keyword = ""
                continue
            if word[0].startswith("#"):
                break
            if word[0] in ("machine", "default"):
                entries.append({})
            if word[0] in ("machine", "login", "password", "account"):
                keyword = word[0]
    return entries


def _unquote(word: re.Match[str]) -> str:
    if word["quoted"] is None:
        return word[0]
    return re.sub(r"\\(.)", lambda match: _NETRC_ESCAPES.get(match[1], match[1]), word["quoted"])


def _container_logins(image: RegistryImage) -> Iterator[Login]:
    for file in _auth_files():
        config = from_json(_DockerConfig, parse_json(_read(file))) or _DockerConfig()
        # Longest scope first, so that host/namespace comes before host.
        scopes = sorted({*(config.credHelpers or ()), *(config.auths or ())}, key=len, reverse=True)
        for scope in scopes:
            if _covers(scope, image):
                yield from _logins_for(scope, config)


def _auth_files() -> list[str]:
    environ = context.environ()
    runtime_auth_file = f"/run/containers/{os.getuid()}/auth.json"
    if runtime_dir := environ.get("XDG_RUNTIME_DIR"):
        runtime_auth_file = f"{runtime_dir}/containers/auth.json"
    docker_dir = environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    return [
        environ.get("REGISTRY_AUTH_FILE", ""),
        runtime_auth_file,
        f"{_config_home()}/containers/auth.json",
        f"{docker_dir}/config.json",
    ]


def _covers(scope: str, image: RegistryImage) -> bool:
    """A scope is a host, a host with a namespace, or a URL of which only the host counts."""
    prefix = re.sub(r"^https?://([^/]+).*", r"\1", scope).rstrip("/") + "/"
    hosts = [image.host]
    if image.host == DOCKER_HUB:
        hosts = list(DOCKER_HUB_NAMES)
    return any(f"{host}/{image.repository}/".startswith(prefix) for host in hosts)


def _logins_for(scope: str, config: _DockerConfig) -> Iterator[Login]:
    if helper := (config.credHelpers or {}).get(scope) or config.credsStore:
        reply = process.capture([f"docker-credential-{helper}", "get"], context.environ(), scope)
        answer = from_json(_HelperAnswer, parse_json(reply.stdout))
        if answer and answer.Secret:
            yield Login(answer.Username, answer.Secret)
    entry = (config.auths or {}).get(scope, _Auth())
    if entry.identitytoken:
        yield Login(IDENTITY_TOKEN, entry.identitytoken)
    with suppress(ValueError):
        user, _, password = base64.b64decode(entry.auth or "").decode().partition(":")
        if password:
            yield Login(user, password)


def _config_home() -> str:
    return context.environ().get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _read(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig", "replace")
    except OSError:
        return ""
