"""How the core tells of its work without printing: to a listener that the CLI sets, and to the build's log."""

from __future__ import annotations

import contextvars
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from fatsqsh.support.masking import mask
from fatsqsh.support.units import show_duration

Advance = Callable[[int], None]


class Listener:
    """Hears nothing. The CLI puts a subclass in `report.listener`."""

    def note(self, text: str) -> None: ...

    def began(self, step: str) -> None: ...

    def ended(self, step: str, outcome: str) -> None: ...

    def relay(self, line: str) -> None:
        """A line that another fatsqsh, in a builder job, has printed."""

    def close(self) -> None: ...

    def progress(self, step: str, total: int | None) -> AbstractContextManager[Advance]:
        return nullcontext(lambda size: None)


class Journal:
    """One build's log and step times."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.steps: dict[str, float] = {}


listener = Listener()
_journal: contextvars.ContextVar[Journal | None] = contextvars.ContextVar("journal", default=None)


@contextmanager
def recording(descriptor: int) -> Iterator[Journal]:
    journal = Journal(descriptor)
    token = _journal.set(journal)
    try:
        yield journal
    finally:
        _journal.reset(token)
        journal.descriptor = -1  # a task that is still unwinding must not write to a reused number
        with suppress(OSError):
            os.close(descriptor)


def log(text: str) -> None:
    """Write to the build's log alone. A log that cannot be written fails no build."""
    if journal := _journal.get():
        with suppress(OSError):
            os.write(
                journal.descriptor, f"{time.strftime('%T')} {mask(text)}\n".encode(errors="replace")
            )


def note(text: str) -> None:
    log(text)
    listener.note(text)


@contextmanager
def step(name: str) -> Iterator[None]:
    log(f"== {name}")
    listener.began(name)
    start, outcome = time.monotonic(), "stopped after"
    try:
        yield
        outcome = "done in"
    except Exception:
        outcome = "failed after"
        raise
    finally:
        seconds = time.monotonic() - start
        if journal := _journal.get():
            journal.steps[name] = round(journal.steps.get(name, 0) + seconds, 3)
        log(f"== {name}: {outcome} {show_duration(seconds)}")
        listener.ended(name, f"{outcome} {show_duration(seconds)}")


def seconds_in(*steps: str) -> float:
    journal = _journal.get()
    return sum(journal.steps.get(name, 0) for name in steps) if journal else 0
