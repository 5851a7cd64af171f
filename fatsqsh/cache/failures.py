"""Remembers that a recipe failed, so that 200 jobs do not each spend 15 minutes finding out."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress

from msgspec.structs import replace

from fatsqsh.cache.directory import Cache, read_json, time_limited, write_record
from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.files import modified, read_small_file, remove, unique
from fatsqsh.core.manifest import Validators
from fatsqsh.core.passed_variables import passed_variables
from fatsqsh.core.records import Record, from_json
from fatsqsh.core.request import Request


class RememberedFailure(Record):
    id: str
    reason: str
    output: str = ""
    log: str = ""
    validators: Validators = Validators()
    caller: str = ""  # a hash of the variables and logins that the failed build had
    cause: Cause = Cause.RECIPE
    time: float | None = None  # stored as null: `recall` takes it from the file's own time

    def is_for(self, request: Request) -> bool:
        """Whether this caller would fail too. With other indexes or tokens it might not."""
        return self.caller == _caller_hash(request, salt=self.id)


@time_limited
def remember(cache: Cache, request: Request, failure: Failure, validators: Validators) -> None:
    id = unique()
    caller = _caller_hash(request, salt=id)
    record = RememberedFailure(
        id, str(failure), failure.output, failure.log, validators, caller, failure.cause
    )
    with suppress(OSError):
        write_record(cache, cache.failure(request.key), record)


@time_limited
def recall(cache: Cache, key: str) -> RememberedFailure | None:
    try:
        path = cache.failure(key)
        record = from_json(RememberedFailure, read_json(path))
    except FileNotFoundError:  # there is no cache yet
        return None
    return record and replace(record, time=modified(path))


def forget(cache: Cache, key: str) -> None:
    remove(cache.failure(key))


def _caller_hash(request: Request, salt: str) -> str:
    """A hash of the caller's variables and .netrc: slow and salted, since they hold passwords."""
    variables = passed_variables(context.environ(), request.recipe.install.passed_names)
    logins = ""
    with suppress(OSError, KeyError, UsageError):
        logins = read_small_file(variables["NETRC"]).decode(errors="replace")
    inputs: list[object] = [variables, logins]
    if request.checkout and request.checkout.is_live:  # an edit may mend it, under the same key
        inputs.append(request.checkout.whole_content)
    text = json.dumps(inputs, sort_keys=True)
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=1 << 13, r=8, p=1, dklen=8).hex()
