"""Remembers that a recipe failed, so that 200 jobs do not each spend 15 minutes finding out."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache.files import read_json, write_record
from fatsqsh.cache.layout import Cache, modified, remove, time_limited, unique
from fatsqsh.model.manifest import Validators
from fatsqsh.model.request import Request
from fatsqsh.support import context
from fatsqsh.support.errors import Failure, UsageError
from fatsqsh.support.limits import read_small_file
from fatsqsh.support.records import WrongKind, from_json


class RememberedFailure(NamedTuple):
    id: str
    reason: str
    output: str = ""
    log: str = ""
    validators: Validators = Validators()
    caller: str = ""  # see `is_for`
    time: float | None = None  # not written: `recall` takes it from the file's own time

    def is_for(self, request: Request) -> bool:
        """Whether this caller would fail too. With other indexes or tokens it might not."""
        return self.caller == _caller(request, salt=self.id)


@time_limited
def remember(cache: Cache, request: Request, failure: Failure, validators: Validators) -> None:
    id = unique()
    caller = _caller(request, salt=id)
    record = RememberedFailure(id, str(failure), failure.output, failure.log, validators, caller)
    with suppress(OSError):
        write_record(cache, cache.failure(request.key), record)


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


def _caller(request: Request, salt: str) -> str:
    """A slow, salted hash of the variables that the caller gives the steps. Some are passwords."""
    from fatsqsh.guest.variables import passed_variables

    variables = passed_variables(context.environ(), request.recipe.install.passed_names)
    logins = ""
    with suppress(OSError, KeyError, UsageError):
        logins = read_small_file(variables["NETRC"]).decode(errors="replace")
    text = json.dumps([variables, logins], sort_keys=True)
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=1 << 13, r=8, p=1, dklen=8).hex()
