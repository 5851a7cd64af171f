"""Describes the inputs of images, and how two sets of them differ. It touches no file."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import NamedTuple

from fatsqsh.model.recipe import DEFAULTS
from fatsqsh.support.records import Json, JsonObject

# The fields that say which base or tarball it is. The others describe its state.
_NAMING_FIELDS = ("path", "image", "url", "id")


class Difference(NamedTuple):
    name: str
    old: Json
    new: Json

    def shown(self) -> tuple[str, str, str]:
        """Of two lists, only the lines that the other lacks, unless just the order differs."""
        name, old, new = self
        if not isinstance(old, list) or not isinstance(new, list):
            return name, show(old), show(new)
        if sorted(map(str, old)) == sorted(map(str, new)):
            return name, show(old), show(new)
        removed = [line for line in old if line not in new]
        added = [line for line in new if line not in old]
        return name, show(removed), show(added)


def flatten(inputs: Mapping[str, Json]) -> JsonObject:
    """A manifest's inputs, one value for each name."""
    flat: JsonObject = {}
    for name, value in inputs.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif name == "install":
            flat |= _recipe_fields(value)
        else:
            flat |= _source_fields(name, value)
    if not flat.get("profiles"):
        flat.pop("profiles", None)
    return flat


def input_differences(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Difference]:
    defaults: JsonObject = {"profiles": [], **_recipe_fields(DEFAULTS)}
    found = differences(defaults | flatten(old), defaults | flatten(new))
    # The size and times of a file matter only where it is the same file.
    replaced = tuple(f"{name} " for name, _, _ in found if name in ("base", "tarball"))
    found = [difference for difference in found if not difference.name.startswith(replaced)]
    if "source" in old and "source" in new:  # the path of a checkout does not count
        return [difference for difference in found if difference.name != "source"]
    return found


def differences(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Difference]:
    return [
        Difference(name, old.get(name), new.get(name))
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def show(value: Json) -> str:
    """A value as a table's cell."""
    if isinstance(value, list):
        return ", ".join(map(show, value)) or "-"
    if value is None or value == "":
        return "-"
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _recipe_fields(install: Mapping[str, Json]) -> JsonObject:
    fields = {f"recipe {field}": value for field, value in install.items() if field != "steps"}
    steps = install.get("steps")
    if isinstance(steps, list):
        for number, step in enumerate(steps, 1):
            fields |= _step_fields(step, number)
    return fields


def _step_fields(step: Json, number: int) -> JsonObject:
    if not isinstance(step, dict):
        return {}
    fields = dict(step)
    name = fields.pop("name", f"step {number}")
    if name == "packages":  # the step that --package and --requirements add
        return fields
    return {f"recipe {name} {field}": value for field, value in fields.items()}


def _source_fields(name: str, identity: Mapping[str, Json]) -> JsonObject:
    fields: JsonObject = {}
    for field, value in identity.items():
        if field in _NAMING_FIELDS:
            fields[name] = value
        elif field.endswith("time") and isinstance(value, int):
            fields[f"{name} {field}"] = _show_nanoseconds(value)
        else:
            fields[f"{name} {field}"] = value
    return fields


def _show_nanoseconds(nanoseconds: int) -> str:
    nanoseconds %= 10**19  # a damaged manifest may hold a number that `gmtime` would refuse
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09}Z"
