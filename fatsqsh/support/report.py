"""Tells of the work: to the caller's listener, and to the log of the build in progress.

All text reaches those two through here, and is masked on the way.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fatsqsh.support import context
from fatsqsh.support.journal import Journal as Journal
from fatsqsh.support.listener import Outcome
from fatsqsh.support.masking import mask
from fatsqsh.support.units import show_duration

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
        journal.close()


def log(text: str) -> None:
    """Write to the build's log alone. A log that cannot be written fails no build."""
    if journal := _journal.get():
        line = f"{time.strftime('%T')} {mask(text)}\n"
        journal.add(line.encode(errors="replace"))


def note(text: str) -> None:
    log(text)
    context.listener().note(mask(text))


def printed(line: str) -> None:
    context.listener().printed(mask(line))


def relay(line: str) -> None:
    context.listener().relay(mask(line))


def progress(step: str, done: int, total: int | None) -> None:
    context.listener().advanced(mask(step), done, total)


@contextmanager
def step(name: str) -> Iterator[None]:
    log(f"== {name}")
    context.listener().began(mask(name))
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
        context.listener().ended(mask(name), outcome, seconds)


def seconds_in(*steps: str) -> float:
    journal = _journal.get()
    if journal is None:
        return 0
    return sum(journal.steps.get(name, 0) for name in steps)
