"""Standard error: plain lines with times for a log, or progress bars on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from fatsqsh.core import context
from fatsqsh.core.context import Listener, Outcome, mask
from fatsqsh.core.errors import Failure
from fatsqsh.core.units import show_duration, show_size

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


SLOW_SECONDS = 5

# The steps that no recipe asks for, and that usually take a moment.
_INTERNAL_STEPS = frozenset(
    {
        "unpack tarball",
        "unpack checkout",
        "source",
        "copy base",
        "copy dependencies",
        "copy changes",
        "search for secrets",
        "pack dependencies",
        "compare",
        "pack",
        "checksum",
        "graft",
        "publish",
    }
)


class Display(Listener):
    verbose = False

    def matters(self, step: str, outcome: Outcome, seconds: float) -> bool:
        """Whether the end of a step deserves a line."""
        if self.verbose or step not in _INTERNAL_STEPS:
            return True
        return outcome is Outcome.FAILED or seconds >= SLOW_SECONDS

    def printed(self, line: str) -> None:
        if self.verbose:
            self.relay(f"  | {line}")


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
        if self._announcements.setdefault(step, timer) is timer:  # steps may share a name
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
        return Terminal()
    return Plain()


class Terminal(Display):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._display: Progress | None = None
        self._running: dict[str, TaskID] = {}

    @property
    def display(self) -> Progress:
        """Created on first use: a hit prints nothing, and should not wait for rich to load."""
        with self._lock:
            if self._display is None:
                from rich import progress
                from rich.console import Console

                self._display = progress.Progress(
                    progress.SpinnerColumn(),
                    progress.TextColumn("{task.description:<18}"),
                    progress.BarColumn(24),
                    progress.TextColumn("{task.fields[amount]}"),
                    progress.TimeElapsedColumn(),
                    console=Console(
                        stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True
                    ),
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
            return self._display

    def note(self, text: str) -> None:
        from rich.padding import Padding

        self.display.console.print(
            Padding(text, (0, 0, 0, 2), expand=False), style="dim", soft_wrap=False
        )

    def relay(self, line: str) -> None:
        self.display.console.print(line)

    def began(self, step: str) -> None:
        with self._lock:
            self._running[step] = self.display.add_task(step, total=None, amount="")
            self.display.start()

    def ended(self, step: str, outcome: Outcome, seconds: float) -> None:
        from rich.text import Text

        sign = ("✓", "green")
        duration = show_duration(seconds)
        if outcome is not Outcome.DONE:
            sign = ("✗", "red")
            duration = f"{outcome} {duration}"
        with self._lock:
            if step in self._running:
                self.display.remove_task(self._running.pop(step))
            if self.matters(step, outcome, seconds):
                self.display.console.print(Text.assemble(sign, f" {step:<18} ", (duration, "cyan")))
            if not self._running:
                self.close()

    def advanced(self, step: str, done: int, total: int | None) -> None:
        amount = show_size(done)
        if total:
            amount += f" of {show_size(total)}"
        with self._lock:
            if step in self._running:
                self.display.update(self._running[step], total=total, completed=done, amount=amount)

    def close(self) -> None:
        if self._display and self._display.live.is_started:
            self._display.live.stop()
