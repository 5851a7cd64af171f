"""How a caller hears of the work in progress. The core itself never prints."""

from __future__ import annotations

from enum import StrEnum


class Outcome(StrEnum):
    """How a step ended, worded to stand before a duration."""

    DONE = "done in"
    FAILED = "failed after"
    STOPPED = "stopped after"


class Listener:
    """Hears nothing. A subclass overrides what it wants, and may be called from any thread."""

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
