"""Turns records, which are named tuples, into JSON and back.

Stored JSON may be damaged, or written by another release. So an unknown field is ignored,
and a field of the wrong type reads as its default. `install_seconds` is "install-seconds" in JSON.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

T = TypeVar("T")
Record = TypeVar("Record", bound=NamedTuple)

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
JsonObject: TypeAlias = dict[str, Json]

# A field that is None is left out of the JSON. One of this type is written as null instead.
Nullable: TypeAlias = Annotated[T | None, "written as null"]

_Reader: TypeAlias = Callable[[Any], Any]


class StoredAs(NamedTuple):
    """In `Annotated`, gives the JSON key of a field whose name differs in a released format."""

    key: str


class WrongKind(ValueError):
    """A JSON value does not fit the type that it is read as."""


class _Field(NamedTuple):
    name: str
    key: str
    read: _Reader
    nullable: bool


def parse_json(data: bytes | str) -> dict[str, Any]:
    """The object in `data`, unchecked. Empty if `data` is anything else."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError, TypeError):
        return {}
    if not isinstance(document, dict):
        return {}
    return document


def from_json(record: type[Record], document: Json) -> Record:
    """Raises WrongKind only if `document` is not an object, or lacks a field with no default."""
    if not isinstance(document, dict):
        raise WrongKind
    values = {}
    for field in _fields(record):
        if field.key in document:
            with suppress(WrongKind):
                values[field.name] = field.read(document[field.key])
    make: Callable[..., Record] = record
    try:
        return make(**values)
    except TypeError:
        raise WrongKind from None


def to_json(record: NamedTuple) -> JsonObject:
    document = {}
    for field, value in zip(_fields(type(record)), record, strict=True):
        if value is not None or field.nullable:
            document[field.key] = _write(value)
    return document


def without_wrong_kinds(record: type[Record], document: JsonObject) -> JsonObject:
    """`document` as it is, less the fields that `from_json` would replace by their defaults."""
    kept = dict(document)
    for field in _fields(record):
        try:
            field.read(kept.get(field.key))
        except WrongKind:
            kept.pop(field.key, None)
    return kept


def _write(value: Any) -> Json:
    if hasattr(value, "_fields"):
        return to_json(value)
    if isinstance(value, list | tuple):
        return [_write(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _write(item) for key, item in value.items()}
    plain: Json = value
    return plain


@cache
def _fields(record: type) -> list[_Field]:
    fields = []
    for name, kind in get_type_hints(record, None, {"Json": Json}, include_extras=True).items():
        annotation = None
        if get_origin(kind) is Annotated:
            kind, annotation = get_args(kind)
        key = annotation.key if isinstance(annotation, StoredAs) else name.replace("_", "-")
        fields.append(_Field(name, key, _reader(kind), nullable=isinstance(annotation, str)))
    return fields


def _reader(kind: Any) -> _Reader:
    """A function that returns a JSON value as a `kind`, or raises WrongKind."""
    origin = get_origin(kind)
    if origin in (Union, UnionType):
        return partial(_read_any_of, [_reader(member) for member in get_args(kind)])
    if origin in (list, Sequence):
        return partial(_read_list, _reader(get_args(kind)[0]))
    if origin in (dict, Mapping):
        return partial(_read_object, _reader(get_args(kind)[1]))
    if not isinstance(kind, type):  # where `Json` refers to itself, anything fits
        return lambda value: value
    if issubclass(kind, Enum):
        return partial(_read_enum, kind)
    if hasattr(kind, "_fields"):
        record: Any = kind
        return partial(from_json, record)
    if kind is float:  # JSON does not tell 1 from 1.0
        return partial(_read_scalar, (int, float))
    return partial(_read_scalar, (kind,))


def _read_any_of(readers: list[_Reader], value: Json) -> object:
    for read in readers:
        try:
            return read(value)
        except WrongKind:
            continue
    raise WrongKind


def _read_list(read: _Reader, value: Json) -> object:
    if not isinstance(value, list):
        raise WrongKind
    return [read(item) for item in value]


def _read_object(read: _Reader, value: Json) -> object:
    if not isinstance(value, dict):
        raise WrongKind
    return {key: read(item) for key, item in value.items()}


def _read_enum(kind: type[Enum], value: Json) -> object:
    try:
        return kind(value)
    except ValueError:
        raise WrongKind from None


def _read_scalar(kinds: tuple[type, ...], value: Json) -> object:
    if type(value) not in kinds:  # `isinstance` would take True for a number
        raise WrongKind
    return value
