"""Remembers that a recipe failed, so that 200 jobs do not each spend 15 minutes finding out."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache.files import read_json, write_record
from fatsqsh.cache.layout import Cache, modified, remove, time_limited, unique
from fatsqsh.model.manifest import Validators
from fatsqsh.support.errors import Failure
from fatsqsh.support.records import WrongKind, from_json


class RememberedFailure(NamedTuple):
    id: str
    reason: str
    output: str = ""
    log: str = ""
    validators: Validators = Validators()
    time: float | None = None  # not written: `recall` takes it from the file's own time


@time_limited
def remember(cache: Cache, key: str, failure: Failure, validators: Validators) -> None:
    record = RememberedFailure(unique(), str(failure), failure.output, failure.log, validators)
    with suppress(OSError):
        write_record(cache, cache.failure(key), record)


@time_limited
def recall(cache: Cache, key: str) -> RememberedFailure | None:
    try:
        path = cache.failure(key)
        record = from_json(RememberedFailure, read_json(path))
    except (FileNotFoundError, WrongKind):  # there is no cache yet, or no whole record
        return None
    return record._replace(time=modified(path))


def forget(cache: Cache, key: str) -> None:
    remove(cache.failure(key))
