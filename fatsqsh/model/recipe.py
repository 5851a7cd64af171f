"""Reads a recipe and merges its profiles."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from fatsqsh.guest.common import NEVER_PASSED, decode_text
from fatsqsh.guest.recipe import Install, InstallerName
from fatsqsh.support.errors import UsageError
from fatsqsh.support.limits import read_small_file
from fatsqsh.support.records import JsonObject

# What each {placeholder} of [job-env] becomes in the job's shell.
PLACEHOLDERS = MappingProxyType(
    {
        "job": "${SLURM_JOB_ID:-local$$}",
        "step": "${SLURM_STEP_ID:-0}",
        "rank": "${SLURM_PROCID:-0}",
        "local-rank": "${SLURM_LOCALID:-0}",
    }
)
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z][a-z_-]*)\}")

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_NO_SOURCE_DIR = r"/($|(proc|sys|dev|run|var/run|var/lock|\.fatsqsh)(/|$))"


def as_table(install: Install) -> JsonObject:
    """The values under their names in TOML."""
    table: JsonObject = {}
    for field, value in install._asdict().items():
        if isinstance(value, tuple):
            value = list(value)
        elif isinstance(value, InstallerName):
            value = value.value
        table[field.replace("_", "-")] = value
    return table


DEFAULTS = MappingProxyType(as_table(Install()))


class Recipe(NamedTuple):
    install: Install = Install()
    job_env: Mapping[str, str] = MappingProxyType({})
    profiles: tuple[str, ...] = ()
    text: str = ""

    def keyed(self) -> JsonObject:
        """What counts in the key: the values that are not the defaults."""
        table = as_table(self.install)
        return {name: value for name, value in table.items() if value != DEFAULTS[name]}


def load_recipe(path: str | None, profiles: Sequence[str]) -> Recipe:
    if path is None:
        if profiles:
            raise UsageError(
                f"--profile {profiles[0]} needs a recipe that defines it; pass --recipe"
            )
        return Recipe()
    try:
        return parse_recipe(decode_text(read_small_file(path)), profiles)
    except OSError as error:
        message = f"cannot read the recipe {path}: {error.strerror}; check --recipe"
        raise UsageError(message) from None
    except UnicodeError:
        raise UsageError(f"the recipe {path} is not text; save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"recipe {path}: {error}") from None


def parse_recipe(text: str, profiles: Sequence[str] = ()) -> Recipe:
    import tomllib  # here, so that a request without a recipe does not wait for it

    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}") from None
    for name in document:
        if name in DEFAULTS:
            raise UsageError(f"{name!r} belongs under an [install] line")
    _check_names(document, ("install", "profiles", "job-env"), "table")

    install = Install(**_fields(document.get("install", {}), "install"))
    defined = {}
    for name, table in _table(document.get("profiles", {}), "profiles").items():
        defined[name] = _fields(table, f"profiles.{name}")
    _check_names(profiles, defined, "profile")
    # In the recipe's order, so that the order of the flags does not change the key.
    chosen = tuple(name for name in defined if name in profiles)
    for name in chosen:
        install = _with_profile(install, defined[name])
    return Recipe(install, _job_env(document.get("job-env", {})), chosen, text)


def _with_profile(install: Install, profile: Mapping[str, Any]) -> Install:
    """Lists are appended, and other values replaced."""
    for field, value in profile.items():
        if isinstance(value, tuple):
            value = getattr(install, field) + value
        install = install._replace(**{field: value})
    return install


def _table(value: object, where: str) -> Mapping[str, object]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table; write [{where}] on a line of its own")
    return value


def _fields(value: object, where: str) -> Mapping[str, Any]:
    """A table's values, checked, under their names in `Install`."""
    table = _table(value, where)
    _check_names(table, DEFAULTS, f"[{where}] key")
    fields = {}
    for name, item in table.items():
        fields[name.replace("-", "_")] = _value(name, item, f"{name} in [{where}]")
    return fields


def _value(name: str, value: object, where: str) -> object:
    match name:
        case "wheel-deps":
            if not isinstance(value, bool):
                raise UsageError(f"{where} must be true or false")
            return value
        case "salt":
            return _string(value, where)
        case "installer":
            _check_names([_string(value, where)], ("pip", "uv"), "installer")
            return InstallerName(value)
        case "source-dir":
            return _source_dir(_string(value, where), where)
        case "requirements" | "wheels":
            return _patterns(_strings(name, value, where), where)
        case "pass-env":
            return _variable_names(_strings(name, value, where), where)
        case _:
            return _strings(name, value, where)


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{where} must be a string in quotes")
    if "\0" in value:
        raise UsageError(f"{where} holds a NUL character; remove it")
    return value


def _strings(name: str, value: object, where: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise UsageError(f'{where} must be a list of strings, like {name} = ["…"]')
    return tuple(_string(item, where) for item in value)


def _source_dir(text: str, where: str) -> str:
    path = "/" + posixpath.normpath(text).lstrip("/")
    if not text.startswith("/") or re.match(_NO_SOURCE_DIR, path):
        raise UsageError(
            f"{where} must be an absolute path in the image, like /opt/src, "
            "outside /proc, /dev, /run"
        )
    return path


def _patterns(patterns: tuple[str, ...], where: str) -> tuple[str, ...]:
    for pattern in patterns:
        if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
            raise UsageError(
                f"{where}: {pattern!r} is not inside the tarball; "
                "give a path from the tarball's top"
            )
    return patterns


def _variable_names(names: tuple[str, ...], where: str) -> tuple[str, ...]:
    for name in names:
        if not VARIABLE.fullmatch(name):
            raise UsageError(
                f"{where}: {name!r} is not a variable's name; list names without values"
            )
        if name.startswith(NEVER_PASSED):
            raise UsageError(f"{where}: {name} makes an import that starts MPI hang; remove it")
    return names


def _job_env(table: object) -> Mapping[str, str]:
    variables = {}
    for name, value in _table(table, "job-env").items():
        if not VARIABLE.fullmatch(name):
            raise UsageError(
                f"{name!r} in [job-env] is not a variable's name; use letters, digits and _"
            )
        if type(value) is int:
            value = str(value)
        variables[name] = _string(value, f"{name} in [job-env]")
        _check_names(PLACEHOLDER.findall(variables[name]), PLACEHOLDERS, "[job-env] placeholder")
    return variables


def _check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    choices = list(known)
    for name in names:
        if name in choices:
            continue
        from difflib import get_close_matches

        if nearest := get_close_matches(name.lower(), choices, 1):
            raise UsageError(f"unknown {what} {name!r}; did you mean {nearest[0]!r}?")
        raise UsageError(
            f"unknown {what} {name!r}; the choices are: {', '.join(choices) or 'none'}"
        )
