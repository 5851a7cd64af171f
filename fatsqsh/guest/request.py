"""What the host asks of the guest, and what it hears back.

The two sides import these same classes, so a request travels as a pickle. An answer comes back as
JSON, because the host runs no code that a container wrote.
"""

from __future__ import annotations

import json
import pickle
from typing import TYPE_CHECKING, Mapping, NamedTuple, Sequence

from fatsqsh.guest.errors import Cause, Scene
from fatsqsh.guest.recipe import Install
from fatsqsh.guest.replacement import Replacement
from fatsqsh.guest.resolved import Resolved
from fatsqsh.guest.wheels import Wheel

if TYPE_CHECKING:
    from fatsqsh.guest.groups import Group

_PICKLE_PROTOCOL = 5  # the newest that Python 3.8 reads


class JobCheckout(NamedTuple):
    """Where a checkout lies on the host."""

    directory: str
    snapshot: str  # empty if there is none
    names: Sequence[str] | None  # of its files. None where the job is sure to have the snapshot
    time: int  # that its files are given


class JobRequest(NamedTuple):
    """A job on the base image installs this. It never holds the tarball's address or a secret."""

    key: str
    install: Install
    sha256: str | None
    max_unpacked_size: int
    max_members: int
    login_shell: bool
    has_tarball: bool = True
    checkout: JobCheckout | None = None


class BuildRequest(NamedTuple):
    """One container performs this group of steps, in a build or in a job that fell back."""

    key: str
    install: Install
    group: Group
    variables: Mapping[str, str]
    workers: int


class BuildAnswer(NamedTuple):
    packages: Mapping[str, str] = {}  # names and versions, once the image is complete
    replaced: Sequence[Replacement] = ()
    demands: Sequence[str] = ()  # see Workspace
    project: Wheel | None = None  # the answer to a question
    resolved: Sequence[Resolved] | None = None
    why_inexact: str = ""
    cause: Cause | None = None  # None stands for success
    error: str = ""
    scene: Scene | None = None

    def dumps(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def loads(cls, text: str) -> BuildAnswer:
        answer = cls(**json.loads(text))
        answer = answer._replace(replaced=[Replacement(*row) for row in answer.replaced])
        if answer.resolved is not None:
            answer = answer._replace(resolved=[Resolved(*row) for row in answer.resolved])
        if answer.project:
            *fields, requires, extras = answer.project
            answer = answer._replace(project=Wheel._make([*fields, (*requires,), (*extras,)]))
        if answer.scene:
            answer = answer._replace(scene=Scene(*answer.scene))
        if answer.cause is None:
            return answer
        return answer._replace(cause=Cause(answer.cause))


def dump_request(request: JobRequest | BuildRequest) -> bytes:
    return pickle.dumps(request, _PICKLE_PROTOCOL)
