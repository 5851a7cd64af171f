"""Tells of the work: to the caller's listener, and to the log of the build in progress."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from fatsqsh.support import context
from fatsqsh.support.listener import Outcome
from fatsqsh.support.masking import mask
from fatsqsh.support.units import show_duration


class Journal:
    """One build's log, and the seconds that each of its steps took."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.steps: dict[str, float] = {}


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextmanager
def recording(descriptor: int) -> Iterator[Journal]:
    """Log to `descriptor` within the block, and close it afterwards."""
    journal = Journal(descriptor)
    token = _journal.set(journal)
    try:
        yield journal
    finally:
        _journal.reset(token)
        # A thread that is still unwinding must not write to a number that has been reused.
        journal.descriptor = -1
        with suppress(OSError):
            os.close(descriptor)


def log(text: str) -> None:
    """Write to the build's log alone. A log that cannot be written fails no build."""
    if journal := _journal.get():
        line = f"{time.strftime('%T')} {mask(text)}\n"
        with suppress(OSError):
            os.write(journal.descriptor, line.encode(errors="replace"))


def note(text: str) -> None:
    log(text)
    context.listener().note(mask(text))


def relay(line: str) -> None:
    context.listener().relay(mask(line))


def progress(step: str, done: int, total: int | None) -> None:
    context.listener().advanced(step, done, total)


@contextmanager
def step(name: str) -> Iterator[None]:
    log(f"== {name}")
    context.listener().began(name)
    start = time.monotonic()
    outcome = Outcome.STOPPED
    try:
        yield
        outcome = Outcome.DONE
    except Exception:
        outcome = Outcome.FAILED
        raise
    finally:
        seconds = time.monotonic() - start
        if journal := _journal.get():
            journal.steps[name] = round(journal.steps.get(name, 0) + seconds, 3)
        log(f"== {name}: {outcome} {show_duration(seconds)}")
        context.listener().ended(name, outcome, seconds)


def seconds_in(*steps: str) -> float:
    journal = _journal.get()
    if journal is None:
        return 0
    return sum(journal.steps.get(name, 0) for name in steps)
