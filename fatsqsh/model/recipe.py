"""Reads a recipe and merges its profiles."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fatsqsh.guest.common import DETECT, NEVER_PASSED, decode_text
from fatsqsh.support.errors import UsageError

# These values are left out of the key, so changing one would give old keys a new meaning.
DEFAULTS: dict[str, Any] = {
    "setup": [],
    "requirements": [DETECT],
    "packages": [],
    "wheels": [DETECT],
    "wheel-deps": True,
    "finish": [],
    "check": [],
    "source-dir": "/opt/src",
    "installer": "pip",
    "salt": "",
    "pass-env": [],
}

# What each {placeholder} of [job-env] becomes in the job's shell.
PLACEHOLDERS = {
    "job": "${SLURM_JOB_ID:-local$$}",
    "step": "${SLURM_STEP_ID:-0}",
    "rank": "${SLURM_PROCID:-0}",
    "local-rank": "${SLURM_LOCALID:-0}",
}
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z][a-z_-]*)\}")

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Recipe(NamedTuple):
    install: dict[str, Any]  # every key of DEFAULTS, with the profiles merged in
    job_env: dict[str, str]
    profiles: list[str]
    text: str

    def keyed(self) -> dict[str, Any]:
        return {name: value for name, value in self.install.items() if value != DEFAULTS[name]}


def load_recipe(path: str | None, profiles: Sequence[str]) -> Recipe:
    if path is None:
        if profiles:
            raise UsageError(
                f"--profile {profiles[0]} needs a recipe that defines it; pass --recipe"
            )
        return Recipe(dict(DEFAULTS), {}, [], "")
    try:
        with open(path, "rb") as file:
            return parse_recipe(decode_text(file.read()), profiles)
    except OSError as error:
        raise UsageError(
            f"cannot read the recipe {path}: {error.strerror}; check --recipe"
        ) from None
    except UnicodeError:
        raise UsageError(f"the recipe {path} is not text; save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"recipe {path}: {error}") from None


def parse_recipe(text: str, profiles: Sequence[str] = ()) -> Recipe:
    import tomllib

    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}") from None
    for name in document:
        if name in DEFAULTS:
            raise UsageError(f"{name!r} belongs under an [install] line")
    _check_names(document, ("install", "profiles", "job-env"), "table")
    install = DEFAULTS | _section(document.get("install", {}), "install")
    defined = {
        name: _section(table, f"profiles.{name}")
        for name, table in _table(document.get("profiles", {}), "profiles").items()
    }
    _check_names(profiles, defined, "profile")
    # In the recipe's order, so that the order of the flags does not change the key.
    chosen = [name for name in defined if name in profiles]
    for profile in chosen:
        for name, value in defined[profile].items():
            install[name] = install[name] + value if isinstance(value, list) else value
    return Recipe(install, _job_env(document.get("job-env", {})), chosen, text)


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table; write [{where}] on a line of its own")
    return value


def _section(table: Any, where: str) -> dict[str, Any]:
    _check_names(_table(table, where), DEFAULTS, f"[{where}] key")
    return {name: _value(name, value, f"{name} in [{where}]") for name, value in table.items()}


def _value(name: str, value: Any, where: str) -> Any:
    kind = type(DEFAULTS[name])
    if type(value) is not kind or (
        isinstance(value, list) and not all(isinstance(item, str) for item in value)
    ):
        wanted = {
            list: f'a list of strings, like {name} = ["…"]',
            str: "a string in quotes",
            bool: "true or false",
        }
        raise UsageError(f"{where} must be {wanted[kind]}")
    items = value if isinstance(value, list) else [str(value)]
    if any("\0" in item for item in items):
        raise UsageError(f"{where} holds a NUL character; remove it")
    if name == "installer":
        _check_names([value], ("pip", "uv"), "installer")
    elif name == "source-dir":
        value = "/" + posixpath.normpath(value).lstrip("/") if value.startswith("/") else "/"
        if re.match(r"/($|(proc|sys|dev|run|var/run|var/lock|\.fatsqsh)(/|$))", value):
            raise UsageError(
                f"{where} must be an absolute path in the image, like /opt/src, outside /proc, /dev, /run"
            )
    elif name in ("requirements", "wheels"):
        for pattern in items:
            if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
                raise UsageError(
                    f"{where}: {pattern!r} is not inside the tarball; give a path from the tarball's top"
                )
    elif name == "pass-env":
        for variable in items:
            if not VARIABLE.fullmatch(variable):
                raise UsageError(
                    f"{where}: {variable!r} is not a variable's name; list names without values"
                )
            if variable.startswith(NEVER_PASSED):
                raise UsageError(
                    f"{where}: {variable} makes an import that starts MPI hang; remove it"
                )
    return value


def _job_env(table: Any) -> dict[str, str]:
    for name, value in _table(table, "job-env").items():
        if not VARIABLE.fullmatch(name):
            raise UsageError(
                f"{name!r} in [job-env] is not a variable's name; use letters, digits and _"
            )
        if type(value) not in (str, int) or "\0" in str(value):
            raise UsageError(f"{name} in [job-env] must be a string in quotes")
        _check_names(PLACEHOLDER.findall(str(value)), PLACEHOLDERS, "[job-env] placeholder")
    return {name: str(value) for name, value in table.items()}


def _check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    choices = list(known)
    for name in names:
        if name not in choices:
            from difflib import get_close_matches

            nearest = get_close_matches(name.lower(), choices, 1)
            advice = (
                f"did you mean {nearest[0]!r}?"
                if nearest
                else f"the choices are: {', '.join(choices) or 'none'}"
            )
            raise UsageError(f"unknown {what} {name!r}; {advice}")
