"""The base of the records that are stored as JSON, and their way to JSON and back.

msgspec only checks and converts here. The text is read and written by `json`, because a path that
is not UTF-8 becomes a string with lone surrogates, which msgspec's own JSON refuses.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import msgspec

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
JsonObject: TypeAlias = dict[str, Json]


@dataclass_transform(frozen_default=True)  # tells mypy that subclasses inherit `frozen`
class Record(msgspec.Struct, frozen=True, rename="kebab"):
    """`install_seconds` is "install-seconds" in JSON. A reader ignores fields it does not know."""


R = TypeVar("R", bound=Record)


def parse_json(data: bytes | str) -> dict[str, Any]:
    """The object in `data`, unchecked. Empty if `data` is anything else."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError, TypeError):
        return {}
    if not isinstance(document, dict):
        return {}
    return document


def from_json(kind: type[R], document: JsonObject) -> R | None:
    """None if a field has the wrong type, or if one that has no default is missing."""
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError):  # a surrogate where no free text belongs
        return None


def to_json(record: Record) -> JsonObject:
    document: JsonObject = msgspec.to_builtins(record)
    return document
