"""The cache's small JSON files. Any of them may vanish or be damaged, and then reads as empty."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from fatsqsh.cache.layout import Cache, remove


def read_json(path: Path | str) -> dict[str, Any]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return parse_json(file.read(16 << 20))
    except OSError:
        return {}


def parse_json(data: bytes | str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError, TypeError):
        return {}
    return document if isinstance(document, dict) else {}


def write_json(cache: Cache, path: Path, document: dict[str, Any]) -> None:
    replace_file(cache, path, json_bytes(document))


def json_bytes(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def replace_file(cache: Cache, path: Path, data: bytes = b"") -> None:
    """Readers see the old file or the new. Unlike a write in place, this also works on another user's file."""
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
