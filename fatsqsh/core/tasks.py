"""Work in threads that can be timed out and stopped.

A call into a dead network file system ignores every signal but SIGKILL. The only way to give up
on one is to make it in another thread, and to stop waiting for that thread.

Stopping is cooperative: long loops call `checkpoint`, so that clean-up code is never cut short.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, Generic, Self, TypeVar

from fatsqsh.core.errors import Failure

T = TypeVar("T")

TICK = 0.05  # seconds between two checks of whether to stop

# The flags of the running task and of those that started it: stopping a task stops its subtasks.
_stop_flags: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_flags", default=())


class Stopped(BaseException):
    """Unwinds a task whose result is no longer wanted."""


class Task(Generic[T]):
    """Starts `work` at once, in a thread.

    Leaving the `with` block stops the task, and gives it `grace` seconds to clean up.
    """

    _value: T

    def __init__(self, work: Callable[[], T], grace: float = 1) -> None:
        self._grace = grace
        self._stop = threading.Event()
        self._done = threading.Event()
        self._error: BaseException | None = None
        # A daemon, so that a thread that is stuck for good does not keep the process alive.
        thread = threading.Thread(target=copy_context().run, args=(self._run, work), daemon=True)
        thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        _stop_flags.set((*_stop_flags.get(), self._stop))
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether the task ended in time.

        Ticks are counted instead of clock time, so a job that Slurm suspends does not time out.
        """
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
        return self._value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._done.wait(self._grace)


class lazy_property(Generic[T]):
    """`cached_property` without its lock, which up to Python 3.11 all objects of a class share.

    With that lock, a thread that is stuck in one cache would stop every other cache too.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _: type) -> T:
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


def within(seconds: float, late: Failure, work: Callable[[], T], grace: float = 0) -> T:
    """The result of `work`, or `late` raised after `seconds`."""
    with Task(work, grace) as task:
        if not task.wait(seconds):
            raise late
        return task.result()


def checkpoint() -> None:
    """Raise `Stopped` if the task that calls this has been told to stop."""
    if any(flag.is_set() for flag in _stop_flags.get()):
        raise Stopped


def sleep(seconds: float) -> None:
    """Like `time.sleep`, but a task can be stopped meanwhile."""
    deadline = time.monotonic() + seconds
    while seconds > 0:
        checkpoint()
        time.sleep(min(TICK, seconds))
        seconds = deadline - time.monotonic()
