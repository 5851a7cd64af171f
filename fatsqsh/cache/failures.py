"""Remembers that a recipe failed, so that 200 jobs do not each spend 15 minutes finding that out."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from fatsqsh.cache.files import read_json, write_json
from fatsqsh.cache.layout import Cache, modified, remove, unique
from fatsqsh.support.errors import Failure


def _path(cache: Cache, key: str) -> Path:
    return cache.root / "logs" / f"{key}.failed"


def remember(cache: Cache, key: str, failure: Failure, validators: dict[str, Any]) -> None:
    record = {"id": unique(), "reason": str(failure), "output": failure.output, "log": failure.log}
    with suppress(OSError):
        write_json(cache, _path(cache, key), record | {"validators": validators})


def recall(cache: Cache, key: str) -> dict[str, Any]:
    """The last failure with its `time`, or nothing."""
    record = read_json(_path(cache, key))
    return (
        record | {"time": modified(_path(cache, key))} if {"id", "reason"} <= record.keys() else {}
    )


def forget(cache: Cache, key: str) -> None:
    remove(_path(cache, key))
