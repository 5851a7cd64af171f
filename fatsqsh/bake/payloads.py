"""Unzips the payloads of the source's wheels ahead of their step, and hands them to its container.

This goes on beside the earlier steps, which seldom use every core. guest/builder/parallel_wheels.py
is the other side.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fatsqsh.bake.unzip import unzip
from fatsqsh.guest.builder.parallel_wheels import NEWS_DIRECTORY, PAYLOADS, PENDING_FILE
from fatsqsh.guest.builder.payload import DividedWheel
from fatsqsh.guest.planning.plan import Plan
from fatsqsh.guest.recipe import InstallerName
from fatsqsh.runtime.protocol import Mount
from fatsqsh.runtime.roots import Root
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.support import process, report, tasks


def can_unzip_ahead(plan: Plan) -> bool:
    """uv uses all cores by itself. Only the image's Python can choose among a project's wheels."""
    if plan.install.installer is InstallerName.UV:
        return False
    return 0 < len(plan.wheels) == len({wheel.name for wheel in plan.wheels})


class Payloads(tasks.Task[bool]):
    """Its result is whether they could be unzipped."""

    def __init__(self, plan: Plan, work: Path) -> None:
        self._plan = plan
        self._unzipped = Path(tempfile.mkdtemp(prefix="payloads-", dir=work))
        self._news = Path(tempfile.mkdtemp(prefix="news-", dir=work))
        (self._news / PENDING_FILE).touch()
        super().__init__(self._unzip, grace=5)

    @contextmanager
    def handing_over(self, root: Root, as_root: Sequence[str]) -> Iterator[Mount]:
        """They appear in `root` during the block. The mount tells its container when they have."""
        with tasks.Task(partial(self._hand_over, root, as_root)):
            yield Mount(str(self._news), NEWS_DIRECTORY)

    def _unzip(self) -> bool:
        with report.step("unzip wheels"):
            try:
                for number, wheel in enumerate(self._plan.wheels):
                    path = self._plan.tree / wheel.path
                    unzip(path, DividedWheel(path).payload, self._unzipped / str(number))
            except Exception as error:  # if a wheel or the disk is at fault, pip will say so
                report.log(f"not unzipping the wheels: {error}")
                remove_tree(self._unzipped)  # pip may need the room
                return False
        return True

    def _hand_over(self, root: Root, as_root: Sequence[str]) -> None:
        """Through the overlay a move would be a copy, so it goes straight to the upper directory.

        The overlay has nothing cached of that name, since nobody looks for it while it is pending.
        """
        move = ["mv", "--no-target-directory", str(self._unzipped), f"{root.changes}{PAYLOADS}"]
        try:
            if self.result():
                process.attempt([*as_root, *move])
        finally:
            (self._news / PENDING_FILE).unlink()
