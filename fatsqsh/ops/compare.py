"""Describes the inputs of images, and how two sets of them differ. It touches no file."""

from __future__ import annotations

import json
import time
from typing import Any, NamedTuple

from fatsqsh.model.recipe import DEFAULTS


class Difference(NamedTuple):
    name: str
    old: Any
    new: Any

    def shown(self) -> tuple[str, str, str]:
        """Of two lists, only the lines that the other lacks, unless the order is all that differs."""
        old, new = self.old, self.new
        if (
            isinstance(old, list)
            and isinstance(new, list)
            and sorted(map(str, old)) != sorted(map(str, new))
        ):
            old, new = (
                [line for line in old if line not in new],
                [line for line in new if line not in old],
            )
        return self.name, show(old), show(new)


def flatten(inputs: dict[str, Any]) -> dict[str, Any]:
    """A manifest's inputs, one value for each name."""
    flat: dict[str, Any] = {}
    for name, value in inputs.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif name == "install":
            flat |= {f"recipe {key}": item for key, item in value.items()}
        else:
            for key, item in value.items():
                label = name if key in ("path", "image", "url", "id") else f"{name} {key}"
                flat[label] = (
                    _moment(item) if key.endswith("time") and isinstance(item, int) else item
                )
    return {name: value for name, value in flat.items() if value or name != "profiles"}


def input_differences(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    defaults = {"profiles": [], **{f"recipe {name}": value for name, value in DEFAULTS.items()}}
    found = differences(defaults | flatten(old), defaults | flatten(new))
    # The size and times of a file matter only where it is the same file.
    others = tuple(
        f"{difference.name} " for difference in found if difference.name in ("base", "tarball")
    )
    return [difference for difference in found if not difference.name.startswith(others)]


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    names = sorted({*old, *new})
    return [
        Difference(name, old.get(name), new.get(name))
        for name in names
        if old.get(name) != new.get(name)
    ]


def show(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(show, value)) or "-"
    return "-" if value in (None, "") else value if isinstance(value, str) else json.dumps(value)


def _moment(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds % 10**19, 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09}Z"
