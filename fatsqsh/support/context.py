"""What belongs to one call of fatsqsh: its environment, its listener and its secrets.

A program may call the API many times and from many threads, so none of this is a module's state.
The context travels in a context variable, which `tasks.Task` hands on to the threads it starts.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from fatsqsh.guest.masking import Secrets
from fatsqsh.support.listener import Listener

P = ParamSpec("P")
T = TypeVar("T")


class Context:
    def __init__(self, listener: Listener | None = None) -> None:
        # The one place on the host that reads the process's environment.
        self.environ: Mapping[str, str] = dict(os.environ)  # noqa: TID251
        self.listener = listener or Listener()
        self.secrets = Secrets()
        self.answers: dict[Hashable, object] = {}  # kept by `once_per_call`


_current: ContextVar[Context] = ContextVar("context")


@contextmanager
def using(context: Context) -> Iterator[Context]:
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


def current() -> Context:
    """The context of the call in progress. Outside any call, a new one that nobody listens to."""
    return _current.get(None) or Context()


def environ() -> Mapping[str, str]:
    """The caller's variables, as they were when the call began."""
    return current().environ


def listener() -> Listener:
    return current().listener


def once_per_call(function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, for answers that may have changed by the next call of the API."""

    @wraps(function)
    def remembering(*arguments: P.args, **options: P.kwargs) -> T:
        answers = current().answers
        question = (function, arguments, tuple(options.items()))
        if question not in answers:
            answers[question] = function(*arguments, **options)
        return cast(T, answers[question])

    return remembering
