"""Finds uv, and sets it up to give what pip would give."""

from __future__ import annotations

import configparser
import os
import re
import shutil
import subprocess
from contextlib import suppress
from typing import Mapping

from packaging.specifiers import SpecifierSet

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.installing.packages import Python
from fatsqsh.guest.workspace import Program, Workspace

FETCHED_DIRECTORY = "uv"  # in scratch

# uv reads neither pip's variables nor its configuration files.
_UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}
_TRUE = ("1", "true", "yes", "on")


def find_uv(workspace: Workspace, versions: str = "") -> str | None:
    """The image's, else the host's, else one that was fetched from the index."""
    in_image = shutil.which("uv", path=workspace.env["PATH"])
    fetched = str(workspace.scratch / FETCHED_DIRECTORY / "bin/uv")
    for candidate in (in_image, f"{HOST_MOUNT_DIR}/uv", fetched):
        if candidate and _suits(candidate, versions):
            return candidate
    return None


def uv_pip_install(uv: str, python: Python, env: Mapping[str, str]) -> Program:
    settings = pip_settings(python, env)
    command = [uv, "pip", "install", "--python", python.executable, *_config_option(env)]
    if is_on(settings, "no-index"):
        command.append("--no-index")
    if is_on(settings, "pre"):
        command.append("--prerelease=allow")
    # pip takes the best version that any index has.
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", **uv_variables(settings), **env}
    return Program("uv", command, variables)


def is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in _TRUE


def split_index(index: str) -> tuple[str, str]:
    """The name and the URL. uv's variables take `URL` or `name=URL`."""
    if re.match(r"[\w.-]+=", index):
        name, _, url = index.partition("=")
        return name, url
    return "", index


def uv_variables(settings: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for setting, variable in _UV_VARIABLES.items():
        separator = "," if setting == "find-links" else " "
        if settings.get(setting):
            variables[variable] = separator.join(settings[setting].split())
    return variables


def pip_settings(python: Python, env: Mapping[str, str]) -> dict[str, str]:
    """What `pip install` would be configured with, by the image's files and by variables."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _pip_config_files(python, env):
        with suppress(configparser.Error, UnicodeError):
            parser.read(path, "utf-8")
    settings = {}
    for section in filter(parser.has_section, ("global", "install")):
        for name, value in parser.items(section):
            settings[name.replace("_", "-")] = value
    for name, value in env.items():
        if name.startswith("PIP_") and value:
            settings[name[len("PIP_") :].lower().replace("_", "-")] = value
    return settings


def _pip_config_files(python: Python, env: Mapping[str, str]) -> list[str]:
    """A later file overrides an earlier one."""
    named = env.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf"]
    if not os.path.exists(named):
        files += [f"{_home(env)}/.pip/pip.conf", f"{_config_home(env)}/pip/pip.conf"]
    return [*files, f"{python.prefix}/pip.conf", named]


def _config_option(env: Mapping[str, str]) -> list[str]:
    """The image's uv.toml counts. The project's [tool.uv] does not, as it would not for pip."""
    if env.get("UV_CONFIG_FILE"):
        return []
    for directory in (_config_home(env), "/etc/xdg", "/etc"):
        if os.path.isfile(f"{directory}/uv/uv.toml"):
            return ["--config-file", f"{directory}/uv/uv.toml"]
    return ["--no-config"]


def _home(env: Mapping[str, str]) -> str:
    return env.get("HOME", "/root")


def _config_home(env: Mapping[str, str]) -> str:
    return env.get("XDG_CONFIG_HOME") or f"{_home(env)}/.config"


def _suits(program: str, versions: str) -> bool:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, check=True, text=True)
        return not versions or SpecifierSet(versions).contains(answer.stdout.split()[1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        return False
