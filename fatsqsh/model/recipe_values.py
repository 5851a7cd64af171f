"""Checks the values of a recipe. `where` names a value's place in a message."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping

from fatsqsh.guest.common import NEVER_PASSED
from fatsqsh.guest.recipe import Variables
from fatsqsh.support.errors import UsageError

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_NO_SOURCE_DIR = r"/($|(proc|sys|dev|run|var/run|var/lock|\.fatsqsh)(/|$))"


def table(value: object, where: str) -> Mapping[str, object]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table; write [{where}] on a line of its own")
    return value


def boolean(value: object, where: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{where} must be true or false")
    return value


def string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{where} must be a string in quotes")
    if "\0" in value:
        raise UsageError(f"{where} holds a NUL character; remove it")
    return value


def strings(name: str, value: object, where: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise UsageError(f'{where} must be a list of strings, like {name} = ["…"]')
    return tuple(string(item, where) for item in value)


def source_dir(text: str, where: str) -> str:
    path = "/" + posixpath.normpath(text).lstrip("/")
    if not text.startswith("/") or re.match(_NO_SOURCE_DIR, path):
        raise UsageError(
            f"{where} must be an absolute path in the image, like /opt/src, "
            "outside /proc, /dev, /run"
        )
    return path


def paths_in_source(paths: tuple[str, ...], where: str) -> tuple[str, ...]:
    for path in paths:
        if not path or path.startswith("/") or ".." in path.split("/"):
            raise UsageError(
                f"{where}: {path!r} is not inside the tarball or the checkout; "
                "give a path from its top"
            )
    return paths


def variable_names(names: tuple[str, ...], where: str) -> tuple[str, ...]:
    for name in names:
        if not VARIABLE.fullmatch(name):
            raise UsageError(f"{where}: {name!r} is not a variable's name; give names alone")
        if name.startswith(NEVER_PASSED):
            raise UsageError(f"{where}: {name} makes an import that starts MPI hang; remove it")
    return names


def variables(value: object, where: str) -> Variables:
    """In the order of their names, so that the order in the recipe does not change the key."""
    if not isinstance(value, dict):
        raise UsageError(f'{where} must be a table, like env = {{ MAX_JOBS = "8" }}')
    variable_names(tuple(value), where)
    pairs = []
    for name, item in sorted(value.items()):
        # A float is refused, since 9.0 and 9.10 would not stay the text that was written.
        text = str(item) if type(item) is int else item
        pairs.append((name, string(text, f"{name} of {where}")))
    return tuple(pairs)


def check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    choices = list(known)
    for name in names:
        if name in choices:
            continue
        from difflib import get_close_matches

        if nearest := get_close_matches(name.lower(), choices, 1):
            raise UsageError(f"unknown {what} {name!r}; did you mean {nearest[0]!r}?")
        known_names = ", ".join(choices) or "none"
        raise UsageError(f"unknown {what} {name!r}; the choices are: {known_names}")
