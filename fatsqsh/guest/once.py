"""Runs a piece of work in one of a container's tasks, on behalf of all of them."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path
from typing import Callable

from fatsqsh.portable.errors import Cause, InstallError


def done_text(what: str) -> str:
    return f"done {what}"


def once(record: Path, what: str, work: Callable[[], None]) -> None:
    """Other tasks wait, and fail if `work` fails or dies. A later Slurm step may try again."""
    step = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    with open(record, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            waited = False
        except BlockingIOError:
            fcntl.flock(file, fcntl.LOCK_EX)
            waited = True
        file.seek(0)
        state = file.read()
        if state == done_text(what):
            return
        if state == f"began {what} {step}" and (waited or step.strip()):
            raise InstallError(
                Cause.RECIPE, "the install failed in another task of this container; see its output"
            )
        file.truncate(0)
        file.write(f"began {what} {step}")
        file.flush()
        work()
        file.truncate(0)
        file.write(done_text(what))
