"""Standard error: plain lines with times, for a log."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress

from fatsqsh.cli.detail import SLOW_SECONDS, Display
from fatsqsh.support import context
from fatsqsh.support.errors import Failure
from fatsqsh.support.listener import Listener, Outcome
from fatsqsh.support.masking import mask
from fatsqsh.support.units import show_duration


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed log must not fail the job
        sys.stderr.write(mask(text) + "\n")
        sys.stderr.flush()


def say_failure(failure: Failure, lead: str) -> None:
    lines = [f"fatsqsh: {lead}: {failure}"]
    lines += [f"  | {line}" for line in failure.output.splitlines()]
    if failure.log:
        lines.append(f"fatsqsh: full log: {failure.log}")
    say("\n".join(lines))


class Plain(Display):
    """A line when a step ends. A slow step is announced too, or the log would seem hung."""

    def __init__(self) -> None:
        self._announcements: dict[str, threading.Timer] = {}

    def note(self, text: str) -> None:
        say(f"fatsqsh: {time.strftime('%T')} {text}")

    def began(self, step: str) -> None:
        if self.verbose:
            self.note(f"{step}: started")
            return
        text = f"{step}: started {show_duration(SLOW_SECONDS)} ago"
        timer = threading.Timer(SLOW_SECONDS, self.note, [text])
        timer.daemon = True
        if self._announcements.setdefault(step, timer) is timer:  # two copies may share a name
            timer.start()

    def ended(self, step: str, outcome: Outcome, seconds: float) -> None:
        if timer := self._announcements.pop(step, None):
            timer.cancel()
        if self.matters(step, outcome, seconds):
            self.note(f"{step}: {outcome} {show_duration(seconds)}")

    def relay(self, line: str) -> None:
        say(line)


def set_verbose(verbose: bool) -> None:
    listener = context.listener()
    if isinstance(listener, Display):
        listener.verbose = verbose


def choose_listener() -> Listener:
    if sys.stderr.isatty():
        from fatsqsh.cli.terminal import Terminal

        return Terminal()
    return Plain()
