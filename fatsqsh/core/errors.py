"""The ways a call can go wrong."""

from __future__ import annotations

import errno
import signal

from fatsqsh.core.causes import Cause
from fatsqsh.core.context import mask


class UsageError(Exception):
    """A mistake in the call or the recipe. It exits with 2 and never falls back."""


class CannotBeLive(UsageError):
    """The checkout cannot be mounted. Unless --live was given, a job takes the frozen copy."""

    LEAD = "the checkout cannot be live: "  # what the command line says before the reason


class Failure(Exception):
    """An error that is no mistake in the call. After one in the cache, a job falls back.

    `cause` is one word, for scripts and statistics.
    `output` is the end of what the failing program printed.
    """

    def __init__(self, cause: Cause, message: str, output: str = "") -> None:
        # The message and the output are stored in the cache, and may quote a recipe's password.
        super().__init__(mask(message))
        self.cause = cause
        self.output = mask(output)
        self.log = ""

    @property
    def is_of_the_recipe(self) -> bool:
        """Whether the build would fail on any node, so that a job should not try it again."""
        return self.cause in (Cause.RECIPE, Cause.REMEMBERED)

    @classmethod
    def of(cls, error: Exception) -> Failure:
        """Describe any exception as a failure."""
        if isinstance(error, Failure):
            return error
        if not isinstance(error, OSError):
            advice = "please report it with the build's log"
            return cls(Cause.INTERNAL, f"internal error ({error!r}); {advice}")
        problem = str(error)
        if error.filename:
            problem = f"{error.filename}: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "free some space there, for example with `fatsqsh prune --max-size`"
            return cls(Cause.SPACE, f"{problem}; {advice}")
        advice = "`fatsqsh doctor` checks the cache and work directories"
        return cls(Cause.FILESYSTEM, f"{problem}; {advice}")


class NotInstalled(Failure):
    """This node lacks a program."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(Cause.RUNTIME, f"{problem}; {fix}")
        self.problem = problem
        self.fix = fix


class CannotMount(Failure):
    """Images cannot be mounted under an overlay here. Unpacking them may still work."""

    def __init__(self, message: str) -> None:
        super().__init__(Cause.RUNTIME, message)


class NoPython(Failure):
    """The image cannot run the guest."""

    def __init__(self) -> None:
        advice = "use one with Python 3.8 or later, or install that in the recipe's `setup`"
        super().__init__(
            Cause.BASE, f"the base has no python3 on its PATH, or a broken or old one; {advice}"
        )


class Superseded(Exception):
    """Another builder took over or published first, so this one's work must not be published."""


class Interrupted(BaseException):
    """A signal asked the process to end."""

    def __init__(self, number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}")
        self.status = 128 + number
