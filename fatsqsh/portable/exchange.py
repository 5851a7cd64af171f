"""The host's requests to the guest, the guest's answers, and the directory that carries both.

Both sides import these classes, so a request is sent as a pickle. An answer is JSON, because
unpickling it would let a container run code on the host.
"""

from __future__ import annotations

import json
import pickle
from dataclasses import astuple
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from fatsqsh.portable.constants import HOST_MOUNT_DIR
from fatsqsh.portable.errors import Cause, FailedCommand
from fatsqsh.portable.recipe import Install
from fatsqsh.portable.records import Replacement, Resolved
from fatsqsh.portable.steps import Group
from fatsqsh.portable.wheels import Wheel

_PICKLE_PROTOCOL = 5  # the newest that Python 3.8 reads

ARCHIVE_FILE = "guest.zip"
REQUEST_FILE = "request.pickle"
ANSWER_FILE = "answer.json"
STARTED_FILE = "started"
READ_ONLY_FILE = "read-only"  # the guest could not make its root writable


class BuildRequest(NamedTuple):
    """One container performs this group of steps."""

    key: str
    install: Install
    group: Group
    variables: Mapping[str, str]
    workers: int
    is_live: bool = False  # jobs will mount their checkout over source-dir
    observes_source: bool = False  # the answer must say what the steps have opened there


class BuildAnswer(NamedTuple):
    packages: Mapping[str, str] = {}  # names and versions, once the image is complete
    replaced: Sequence[Replacement] = ()
    version_bounds: Sequence[str] = ()  # such as app>=2: what packages require of the source's
    project: Wheel | None = None  # the result of an AskBackend action
    resolved: Sequence[Resolved] | None = None
    why_inexact: str = ""  # why an earlier layer could not be amended
    notes: Sequence[str] = ()  # for the user
    requirements: Sequence[str] = ()  # exact lines for what was added to the base
    projects: Sequence[str] = ()  # the names of the source's own packages
    opened: Sequence[str] | None = None  # paths in the source, if they could be observed
    cause: Cause | None = None  # None on success
    error: str = ""
    failed_command: FailedCommand | None = None

    def dumps(self) -> str:
        return json.dumps(self._asdict(), default=astuple)

    @classmethod
    def loads(cls, text: str) -> BuildAnswer:
        document = json.loads(text)
        answer = cls(**document)
        replaced = [Replacement(*row) for row in document.get("replaced", ())]
        answer = answer._replace(replaced=replaced)
        if answer.resolved is not None:
            answer = answer._replace(resolved=[Resolved(*row) for row in document["resolved"]])
        if answer.project:
            *fields, requires, extras = answer.project
            answer = answer._replace(project=Wheel._make([*fields, (*requires,), (*extras,)]))
        if answer.failed_command:
            answer = answer._replace(failed_command=FailedCommand(*answer.failed_command))
        if answer.cause is None:
            return answer
        return answer._replace(cause=Cause(answer.cause))


_NO_PYTHON = BuildAnswer(
    cause=Cause.BASE, error="the base has no python3 on its PATH; use one with Python 3.8 or later"
)
# What a container runs, once the image's shell has started up.
ENTRY_SCRIPT = f"""
: >{HOST_MOUNT_DIR}/{STARTED_FILE}
command -v python3 >/dev/null && exec python3 -I -S -B -X utf8 {HOST_MOUNT_DIR}/{ARCHIVE_FILE}
echo '{_NO_PYTHON.dumps()}' >{HOST_MOUNT_DIR}/{ANSWER_FILE}
"""


def write_request(tmp_dir: Path, request: BuildRequest, archive: bytes) -> Path:
    """Prepare an empty directory to be a container's /tmp. Returns the exchange directory in it."""
    tmp_dir.chmod(0o1777)
    exchange = tmp_dir / Path(HOST_MOUNT_DIR).name
    exchange.mkdir()
    (exchange / REQUEST_FILE).write_bytes(pickle.dumps(request, _PICKLE_PROTOCOL))
    (exchange / ARCHIVE_FILE).write_bytes(archive)
    return exchange


def read_answer(exchange: Path) -> BuildAnswer:
    """Only an answer file proves success: an image's scripts can exit with 0 and run nothing."""
    try:
        return BuildAnswer.loads((exchange / ANSWER_FILE).read_text())
    except (OSError, ValueError):
        return BuildAnswer(cause=Cause.RUNTIME, error="the install ended without an answer")
