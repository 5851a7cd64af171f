"""The host's requests to the guest, the guest's answers, and the directory that carries both.

Both sides import these classes, so a request is sent as a pickle. An answer is JSON, because
unpickling it would let a container run code on the host.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Mapping, NamedTuple, Sequence

from fatsqsh.core.build_records import Replacement, Resolved
from fatsqsh.core.causes import Cause, FailedCommand
from fatsqsh.core.install import Install
from fatsqsh.guest.steps import Group
from fatsqsh.guest.wheels import Wheel

ARCHIVE_FILE = "guest.zip"
REQUEST_FILE = "request.pickle"
ANSWER_FILE = "answer.json"
STARTED_FILE = "started"
NO_PYTHON_FILE = "no-python"  # the image has none that can run the guest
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
        return json.dumps(self, default=asdict)
