"""Work in threads that can be timed out and stopped.

A call into a dead network file system ignores every signal but SIGKILL, so the only way to give up on one is to
make it in another thread and stop waiting. Stopping is cooperative: long loops call `checkpoint`, so that clean-up
code is never cut short.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fatsqsh.support.errors import Failure

T = TypeVar("T")

TICK = 0.05
_stop_flags: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "stop_flags", default=()
)


class Stopped(BaseException):
    """Unwinds a task whose result is no longer wanted."""


class Task(Generic[T]):
    """Runs `work` at once. Leaving the `with` block stops it, and gives it `grace` seconds to clean up."""

    def __init__(self, work: Callable[[], T], grace: float = 1) -> None:
        self._grace = grace
        self._stop, self._done = threading.Event(), threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None
        threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, work), daemon=True
        ).start()

    def _run(self, work: Callable[[], T]) -> None:
        _stop_flags.set((*_stop_flags.get(), self._stop))
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def wait(self, seconds: float = float("inf")) -> bool:
        """Whether the task ended in time. Counting ticks leaves out the time for which the job was suspended."""
        while not self._done.wait(min(TICK, seconds)):
            checkpoint()
            seconds -= TICK
            if seconds <= 0:
                return False
        return True

    def result(self) -> T:
        self.wait()
        if self._error:
            raise self._error
        value: T = self._value
        return value

    def __enter__(self) -> Task[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._done.wait(self._grace)


def within(seconds: float, late: Failure, work: Callable[[], T], grace: float = 0) -> T:
    """The result of `work`, or `late` raised after `seconds`."""
    with Task(work, grace) as task:
        if not task.wait(seconds):
            raise late
        return task.result()


def checkpoint() -> None:
    if any(flag.is_set() for flag in _stop_flags.get()):
        raise Stopped


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        checkpoint()
        time.sleep(min(TICK, left))
