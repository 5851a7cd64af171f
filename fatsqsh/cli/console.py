"""Standard error: plain lines with times, for a log."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from fatsqsh.support import report
from fatsqsh.support.errors import Failure
from fatsqsh.support.masking import mask


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed log must not fail the job
        sys.stderr.write(mask(text) + "\n")
        sys.stderr.flush()


def say_failure(failure: Failure, lead: str) -> None:
    lines = [
        f"fatsqsh: {lead}: {failure}",
        *(f"  | {line}" for line in failure.output.splitlines()),
    ]
    say("\n".join([*lines, *([f"fatsqsh: full log: {failure.log}"] if failure.log else [])]))


class Plain(report.Listener):
    def note(self, text: str) -> None:
        say(f"fatsqsh: {time.strftime('%T')} {text}")

    def began(self, step: str) -> None:
        self.note(f"{step}: started")

    def ended(self, step: str, outcome: str) -> None:
        self.note(f"{step}: {outcome}")

    def relay(self, line: str) -> None:
        say(line)


def listen() -> None:
    if sys.stderr.isatty():
        from fatsqsh.cli.terminal import Terminal

        report.listener = Terminal()
    else:
        report.listener = Plain()
