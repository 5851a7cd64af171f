"""Standard error: plain lines with times, for a log."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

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


class Plain(Listener):
    def note(self, text: str) -> None:
        say(f"fatsqsh: {time.strftime('%T')} {text}")

    def began(self, step: str) -> None:
        self.note(f"{step}: started")

    def ended(self, step: str, outcome: Outcome, seconds: float) -> None:
        self.note(f"{step}: {outcome} {show_duration(seconds)}")

    def relay(self, line: str) -> None:
        say(line)


def choose_listener() -> Listener:
    if sys.stderr.isatty():
        from fatsqsh.cli.terminal import Terminal

        return Terminal()
    return Plain()
