"""Standard error on a terminal: a bar for each running step, and one line when it ends."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from fatsqsh.cli.detail import Display
from fatsqsh.support.listener import Outcome
from fatsqsh.support.units import show_duration, show_size

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class Terminal(Display):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._display: Progress | None = None
        self._running: dict[str, TaskID] = {}

    @property
    def display(self) -> Progress:
        """Made on first use: a hit says nothing, and should not wait for rich to load."""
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
