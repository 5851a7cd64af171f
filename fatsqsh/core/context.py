"""The state of one call of fatsqsh: its environment, its listener and its secrets.

A program may call the API many times and from many threads, so none of this is a module's state.
The context travels in a context variable, which `tasks.Task` hands on to the threads it starts.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from fatsqsh.core.masking import Secrets, mask_urls
from fatsqsh.core.passed_variables import passed_variables

P = ParamSpec("P")
T = TypeVar("T")


class Outcome(StrEnum):
    """How a step ended, worded to stand before a duration."""

    DONE = "done in"
    FAILED = "failed after"
    STOPPED = "stopped after"


class Listener:
    """Ignores all progress. Subclasses override the methods, which any thread may call."""

    def note(self, text: str) -> None:
        """Something worth a line in a job's log."""

    def began(self, step: str) -> None:
        """A step has begun. Several may run at once."""

    def advanced(self, step: str, done: int, total: int | None) -> None:
        """A step has moved `done` of `total` bytes."""

    def ended(self, step: str, outcome: Outcome, seconds: float) -> None:
        """A step has ended."""

    def printed(self, line: str) -> None:
        """A line that the installer, or a command of the recipe, has printed."""

    def relay(self, line: str) -> None:
        """A line that another fatsqsh, in a builder job, has printed."""

    def close(self) -> None:
        """No step is running any more, so a display may be taken down."""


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
        key = (function, arguments, tuple(options.items()))
        if key not in answers:
            answers[key] = function(*arguments, **options)
        return cast(T, answers[key])

    return remembering


def hide_variables(*secret_names: str) -> None:
    """Hide the values of these variables, and the logins and tokens in indexes and proxies."""
    variables = passed_variables(environ(), secret_names)
    current().secrets.add_variables(variables, secret_names)


def hide(secret: str) -> None:
    """Mask `secret` for the rest of this call, also where a program prints it outside a URL."""
    current().secrets.add(secret)


def hide_passwords(text: str) -> None:
    """Hide the login and the tokens of each URL in `text`."""
    current().secrets.add_from_urls(text)


def mask(text: str) -> str:
    return current().secrets.mask(text)


def mask_json(value: Any) -> Any:
    """A copy of a JSON value, with the URLs in its strings masked."""
    if isinstance(value, dict):
        return {name: mask_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(item) for item in value]
    if isinstance(value, str):
        return mask_urls(value)
    return value
