"""The one JSON document in which a request travels to a builder job, or to a job's nodes.

The receiver then need not read the recipe or scan a checkout, which may have changed while the job
was queued. The document goes in the environment, because other users can see a job's arguments.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.process import in_parts
from fatsqsh.core.records import Record
from fatsqsh.core.request import Answer, Request

# A checkout's list of files is needed only by a build without a snapshot, and Linux allows a
# program's variables 2 MiB in all. So the list is left out of a document of more bytes than these.
_LONGEST = 100_000
_LONGEST_IF_LIST_IS_NEEDED = 1_000_000


class Handover(Record):
    request: Request | None  # None if the recipe has a secret, and the document may be printed
    answer: Answer | None = None  # a builder job has none yet
    # What a build on a node needs of the caller's variables. The job does not get these.
    build_variables: Mapping[str, str] = {}
    inherited: Sequence[str] = ()  # the variables that were left out for being secret

    def as_variables(self, name: str, needs_file_list: bool) -> dict[str, str]:
        """The document, split over the variables NAME_1, NAME_2 and so on."""
        text = self._encode()
        longest = _LONGEST_IF_LIST_IS_NEEDED if needs_file_list else _LONGEST
        if self.request and self.request.checkout and len(text) > longest:
            unlisted = self.request.checkout._replace(files=None, sizes={}, left_out=())
            text = replace(self, request=self.request._replace(checkout=unlisted))._encode()
        return in_parts(name, text)

    def _encode(self) -> str:
        document = json.dumps(msgspec.to_builtins(self, enc_hook=_to_builtin))
        return base64.b64encode(zlib.compress(document.encode())).decode()


def received(name: str) -> Handover | None:
    """The document in the variables NAME_1, NAME_2 and so on, if they are set."""
    parts = (context.environ().get(f"{name}_{number}", "") for number in count(1))
    text = "".join(takewhile(bool, parts))
    if not text:
        return None
    try:
        document = json.loads(zlib.decompress(base64.b64decode(text)))
        return msgspec.convert(document, Handover, dec_hook=_to_failure)
    except (ValueError, zlib.error, msgspec.ValidationError):
        problem = "this node has another release of fatsqsh than the one that made the job"
        raise UsageError(f"{problem}; submit the job again") from None


def _to_builtin(value: Failure | Mapping[str, Any]) -> object:
    if isinstance(value, Failure):
        return [value.cause, str(value), value.output, value.log]
    return dict(value)


def _to_failure(kind: type, fields: list[str]) -> Failure:
    cause, message, output, log = fields
    failure = Failure(Cause(cause), message, output)
    failure.log = log
    return failure
