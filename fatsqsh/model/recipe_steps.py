"""Reads the [[step]] tables of a recipe."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fatsqsh.guest.recipe import StepTable
from fatsqsh.model import recipe_values as values
from fatsqsh.support.errors import UsageError
from fatsqsh.support.records import JsonObject

# The keys that make a step what it is, each with the others that it may have.
_COMPANIONS = {
    "requirements": ("packages", "args"),
    "packages": ("args",),
    "run": (),
    "project": ("extras", "groups", "args"),
}
_FOR_ANY_STEP = ("inputs", "env", "profile")
_KEYS = (*_COMPANIONS, "args", "extras", "groups", *_FOR_ANY_STEP)


class ConditionalStep(NamedTuple):
    table: StepTable
    profile: str | None  # None for a step that every request has


def read_steps(value: object) -> list[ConditionalStep]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UsageError("each step must be a table; write [[step]], with two pairs of brackets")
    return [_read_step(table, f"step {number}") for number, table in enumerate(value, 1)]


def step_as_table(step: StepTable) -> JsonObject:
    """What counts in the key: the values that are set."""
    table: JsonObject = {}
    for key, value in step._asdict().items():
        if key == "name" or not value:
            continue
        if key == "env":
            table[key] = dict(step.env)
        else:
            table[key] = list(value) if isinstance(value, tuple) else value
    return table


def _read_step(table: Mapping[str, object], name: str) -> ConditionalStep:
    values.check_names(table, _KEYS, f"key in {name}:")
    fields: dict[str, Any] = {}
    for key, value in table.items():
        fields[key] = _value(key, value, f"{key} in {name}")
    kind = next((key for key in _COMPANIONS if fields.get(key)), None)
    if kind is None:
        raise UsageError(f"{name} does nothing; give it requirements, packages, run or project")
    for key in fields:
        if key not in (kind, *_COMPANIONS[kind], *_FOR_ANY_STEP):
            advice = "make them two steps" if key in _COMPANIONS else "remove it"
            raise UsageError(f"{key} in {name} does not go with {kind}; {advice}")
    profile = fields.pop("profile", None)
    return ConditionalStep(StepTable(name, **fields), profile)


def _value(key: str, value: object, where: str) -> object:
    match key:
        case "env":
            return values.variables(value, where)
        case "profile":
            return values.string(value, where)
        case "project":
            (path,) = values.paths_in_source((values.string(value, where),), where)
            return posixpath.normpath(path)
        case "requirements" | "inputs":
            return values.paths_in_source(values.strings(key, value, where), where)
        case "extras" | "groups":
            return _names(values.strings(key, value, where), where)
        case _:
            return values.strings(key, value, where)


def _names(names: tuple[str, ...], where: str) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            raise UsageError(f"{where}: {name!r} is not a name; give each as a string of its own")
    return tuple(sorted(set(names)))
