"""Records which image and which code a Slurm job starts, for `list --job` and `show --job`.

Under pyxis no code of ours runs on the nodes, so srun's prolog runs this module as a program.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from fatsqsh.bake.lookup import event_of_job
from fatsqsh.cache import events
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.events import EventKind
from fatsqsh.core import context, tasks
from fatsqsh.core.build_records import Revision
from fatsqsh.core.errors import Failure
from fatsqsh.core.records import Record, from_json, parse_json, to_json
from fatsqsh.core.request import Answer, Request
from fatsqsh.sources.revision import current_revision, revision_of

_LONGEST_DELAY = 2  # seconds, by which a record may hold up its job


class JobRecord(Record):
    cache_dir: str
    key: str
    build: str
    revision: Revision | None = None  # of a frozen checkout
    live_checkout: str = ""  # its revision is the one that it has when the job starts

    @classmethod
    def of(cls, request: Request, answer: Answer) -> JobRecord:
        record = cls(request.settings.cache_dir, request.key, answer.build)
        if request.checkout and request.is_live:
            return replace_fields(record, live_checkout=request.checkout.path)
        return replace_fields(record, revision=revision_for_job(request))

    def as_text(self) -> str:
        return json.dumps(to_json(self))

    def write(self) -> None:
        """Call this within the job. A slow record is left to finish behind it."""
        tasks.Task(self._write).wait(_LONGEST_DELAY)

    def _write(self) -> None:
        revision = self.revision
        if self.live_checkout:
            revision = current_revision(self.cache_dir, self.key, self.live_checkout)
        event = event_of_job(EventKind.JOB, self.key)
        event = replace_fields(event, image=self.build or None, revision=revision)
        with suppress(OSError, Failure):
            events.record(Cache(self.cache_dir), event)


def revision_for_job(request: Request) -> Revision | None:
    """Without the list of files, which only a manifest needs."""
    revision = None if request.is_live else revision_of(request)
    return revision and replace(revision, changed=None)


if __name__ == "__main__":
    with context.using(context.Context()):
        if record := from_json(JobRecord, parse_json(sys.stdin.read())):
            record.write()
    os._exit(0)  # a thread may still be waiting for a cache that hangs
