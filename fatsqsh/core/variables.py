"""The caller's variables that decide what is installed, and how each counts in a key.

Only what a user takes along to every node may count: the environment, and the environ.d in the
home directory. The site's Enroot files do not, since a login node often lacks them.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import context
from fatsqsh.core.install import Install
from fatsqsh.core.masking import MASK, mask_urls
from fatsqsh.core.passed_variables import CHOOSE_PACKAGES, CONNECTION, replace_paths
from fatsqsh.core.references import Url

# The files that pip and uv read in a directory of --find-links.
_PACKAGE_OR_PAGE = r"(?i).*\.(whl|zip|tar(\.\w+)?|t[gblx]z|html?)"
# Some indexes take a token as a part of the path. A password may hold an unescaped slash.
_POSSIBLE_TOKEN = r"(?<=://)\S+(?=@)|(?<=[^/]/)[\w-]{16,}"


class Variable(NamedTuple):
    name: str
    value: str  # as the steps get it, and so with any login. Empty if it is not set
    identity: str  # what counts in a key
    is_masked: bool = False

    @property
    def shown(self) -> str:
        """The identity for a manifest. A hash stands in for whatever is masked."""
        text = MASK
        if not self.is_masked:
            text = re.sub(_POSSIBLE_TOKEN, MASK, context.mask(self.identity))
        if text == self.identity:
            return text
        return f"{text} (hash {_short_hash(self.identity)})"

    @property
    def may_hold_a_login(self) -> bool:
        urls = re.findall(r"(?i)https?://\S+", self.value)
        return any(mask_urls(url) != url or re.search(_POSSIBLE_TOKEN, url) for url in urls)

    def __repr__(self) -> str:
        return f"Variable({self.name!r})"


def keyed_values(install: Install) -> dict[str, str]:
    """The caller's variables that count. One of `pass-env` is here even if it is not set."""
    user_directory = context.environ().get("ENROOT_CONFIG_PATH") or default_user_directory()
    given = {**environ_d(Path(user_directory)), **_only_set(context.environ())}
    values = {name: given.get(name, "") for name in install.pass_env if name not in CONNECTION}
    for name in (*CHOOSE_PACKAGES, "ENROOT_LOGIN_SHELL"):
        if given.get(name):
            values[name] = given[name]
    return values


def identify(values: Mapping[str, str], install: Install) -> tuple[Variable, ...]:
    variables = []
    for name, value in values.items():
        context.hide_passwords(value)
        if name in CHOOSE_PACKAGES:
            identity = _index_identity(name, value)
            variables.append(Variable(name, value, identity, name in install.secrets))
        else:
            variables.append(Variable(name, value, value, name in install.pass_env))
    return tuple(variables)


def _index_identity(name: str, value: str) -> str:
    """URLs count without their logins, and local directories with the packages in them."""
    packages = []

    def real_path(path: str) -> str:
        packages.extend(_packages_at(Path(path)))
        return os.path.realpath(path)

    value = replace_paths({name: value}, real_path)[name]
    value = re.sub(r"(?i)https?://\S+?(?=,\w+://|\s|$)", _url_identity, value)
    if packages:
        return f"{value} (files {_short_hash(repr(packages))})"
    return value


def _url_identity(url: re.Match[str]) -> str:
    try:
        return str(Url(url[0]).identity()["url"]).rstrip("/")
    except ValueError:  # the installer will say what is wrong with it
        return mask_urls(url[0])


def _packages_at(path: Path) -> list[tuple[str, int, int]]:
    """Each file's name, size and mtime. Its ctime would differ between copies on two nodes."""
    files = [path]
    with suppress(OSError):
        files = [file for file in path.iterdir() if re.fullmatch(_PACKAGE_OR_PAGE, file.name)]
    packages = []
    for file in sorted(files):
        with suppress(OSError):
            status = file.stat()
            packages.append((file.name, status.st_size, status.st_mtime_ns))
    return packages


def environ_d(directory: Path) -> dict[str, str]:
    """What one of Enroot's configuration directories gives every container."""
    variables = {}
    with suppress(OSError):
        for name in sorted(os.listdir(directory / "environ.d")):
            if name.endswith(".env"):
                with suppress(OSError):
                    variables.update(_read_variables(directory / "environ.d" / name))
    return variables


def _read_variables(file: Path) -> dict[str, str]:
    """Enroot replaces ${NAME} by the caller's value, and strips one pair of quotes."""
    text = os.fsdecode(file.read_bytes())
    text = re.sub(r"\$\{(\w+)\}", lambda match: context.environ().get(match[1], ""), text)
    variables = {}
    for name, value in re.findall(r"^[ \t]*(\w+)=(.*)", text, re.MULTILINE):
        variables[name] = re.sub(r"""^["'](.*)["']\s*$""", r"\1", value)
    return variables


def default_user_directory() -> str:
    """Where Enroot reads a user's configuration, unless ENROOT_CONFIG_PATH is set."""
    environ = context.environ()
    home = environ.get("XDG_CONFIG_HOME") or f"{environ.get('HOME', '')}/.config"
    return f"{home}/enroot"


def _only_set(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value}


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]
