"""The cache's small JSON files. Any of them may vanish or be damaged, and then reads as empty."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.cache.layout import Cache, remove
from fatsqsh.support.records import JsonObject, Record, from_json, parse_json, to_json

_LARGEST_FILE = 16 << 20


def read_json(path: Path | str) -> dict[str, Any]:
    try:
        # Without O_NONBLOCK, a named pipe in the file's place would make us wait for ever.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            return parse_json(file.read(_LARGEST_FILE))
    except OSError:
        return {}


def read_record(record: type[Record], path: Path | str) -> Record:
    """For a record whose fields all have defaults."""
    return from_json(record, read_json(path))


def write_record(cache: Cache, path: Path, record: NamedTuple) -> None:
    replace_file(cache, path, json_bytes(to_json(record)))


def json_bytes(document: JsonObject) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def replace_file(cache: Cache, path: Path, data: bytes = b"") -> None:
    """Readers see the old file or the new. Unlike a write, it works on another user's file too."""
    temporary = cache.temporary("file")
    try:
        with open(cache.open(temporary), "wb") as file:
            if data:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        cache.with_parent(path, lambda: os.rename(temporary, path))
    except BaseException:
        remove(temporary)
        raise
