"""Finds a registry's login where users of Enroot, skopeo, podman and Docker keep it."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fatsqsh.model.references import DOCKER_HUB, DOCKER_HUB_NAMES, RegistryImage
from fatsqsh.runtime.site import enroot_setting
from fatsqsh.support import context, process
from fatsqsh.support.masking import hide
from fatsqsh.support.records import parse_json

Login = tuple[str, str]


def find_login(image: RegistryImage) -> Login | None:
    for source in (_enroot_logins, _container_logins):
        for user, password in source(image):
            if image.user in ("", user):
                hide(password)
                return user, password
    return None


def _config_home() -> str:
    return context.environ().get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _enroot_logins(image: RegistryImage) -> Iterator[Login]:
    directory = enroot_setting("ENROOT_CONFIG_PATH") or f"{_config_home()}/enroot"
    hosts = (
        (*DOCKER_HUB_NAMES, "auth.docker.io")
        if image.host == DOCKER_HUB
        else (image.host.partition(":")[0],)
    )
    text = _read(f"{directory}/.credentials")
    for host, user, password in re.findall(
        r"^\s*machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(.*\S)", text, re.M
    ):
        if host in (*hosts, image.host):
            if password.startswith(
                "$"
            ):  # Enroot has the shell expand these: $TOKEN, $(aws ecr get-login-password)
                password = process.capture(
                    ["sh"], context.environ(), f"echo {password}"
                ).stdout.strip()
            yield user, password


def _container_logins(image: RegistryImage) -> Iterator[Login]:
    runtime_dir = context.environ().get("XDG_RUNTIME_DIR")
    files = [
        context.environ().get("REGISTRY_AUTH_FILE", ""),
        f"{runtime_dir}/containers/auth.json"
        if runtime_dir
        else f"/run/containers/{os.getuid()}/auth.json",
        f"{_config_home()}/containers/auth.json",
        f"{context.environ().get('DOCKER_CONFIG') or os.path.expanduser('~/.docker')}/config.json",
    ]
    hosts = DOCKER_HUB_NAMES if image.host == DOCKER_HUB else (image.host,)
    for config in (parse_json(_read(file)) for file in files):
        helpers, auths = config.get("credHelpers") or {}, config.get("auths") or {}
        for scope in sorted(
            {*helpers, *auths}, key=len, reverse=True
        ):  # host/namespace before host
            prefix = re.sub(r"^https?://([^/]+).*", r"\1", scope).rstrip("/") + "/"
            if not any(f"{host}/{image.repository}/".startswith(prefix) for host in hosts):
                continue
            if helper := helpers.get(scope) or config.get("credsStore"):
                answer = parse_json(
                    process.capture(
                        [f"docker-credential-{helper}", "get"], context.environ(), scope
                    ).stdout
                )
                if "Secret" in answer:
                    yield answer.get("Username", ""), answer["Secret"]
            with suppress(KeyError, ValueError):
                user, password = base64.b64decode(auths[scope]["auth"]).decode().split(":", 1)
                yield user, password


def _read(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig", "replace")
    except OSError:
        return ""
