"""The files that a step can see of the context or of another stage, and their hashes.

A stage's files count by their contents, so a stage that is built again to the same result costs
the stages after it nothing.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from fatsqsh.bake.stack import Stack
from fatsqsh.cache.directory import read_record, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.core import report
from fatsqsh.core.files import unique
from fatsqsh.core.records import Record
from fatsqsh.core.request import digest
from fatsqsh.plan.dockerfile.selection import Selection
from fatsqsh.plan.dockerfile.steps import Paths
from fatsqsh.sources.context import exact_entry_of, extract


class _Contents(Record):
    hash: str = ""


class VisibleFiles:
    """Its methods raise ValueError for a path that is missing."""

    def __init__(self, target: Stack, stack_of: Callable[[str], Stack]) -> None:
        """`stack_of` builds the stage that --from names."""
        self._runner = target.runner
        self._cache = target.cache
        self._stack_of = stack_of
        self._selections: dict[Paths, Selection] = {}
        self._extracted: dict[Paths, str] = {}  # the hash of each

    def selection(self, paths: Paths) -> Selection:
        """The files, in a directory that no step may change."""
        if paths not in self._selections:
            top = self._extract(paths) if paths.stage else self._runner.source.result().tree
            self._selections[paths] = Selection(str(top), paths)
        return self._selections[paths]

    def hashes(self, paths: Paths) -> Mapping[str, str]:
        """By names that can be shown to users."""
        if paths.stage:
            return {f"{' '.join(paths.patterns)} of {paths.stage}": self._hash_in_stage(paths)}
        checkout = self._runner.request.checkout
        known = (checkout and checkout.files) or {}
        selection = self.selection(paths)
        names = sorted(selection.needed)
        return {name: known.get(name) or exact_entry_of(selection.top, name) for name in names}

    def _hash_in_stage(self, paths: Paths) -> str:
        """It is remembered, so that a cached step need not read the stage."""
        stack = self._stack_of(paths.stage)
        record = self._cache.record(Area.SUMS, digest(["files", stack.identity(), paths]))
        if not stack.root and (remembered := read_record(_Contents, record).hash):
            with suppress(OSError):  # prune goes by its time
                os.utime(record)
            return remembered
        self.selection(paths)
        if not stack.root:
            with suppress(OSError):
                write_record(self._cache, record, _Contents(self._extracted[paths]))
        return self._extracted[paths]

    def _extract(self, paths: Paths) -> Path:
        """Each root is mounted in namespaces of its own, so files pass through the disk."""
        stack = self._stack_of(paths.stage)
        directory = self._runner.work / f"files-{unique()}"
        with ExitStack() as mounts, report.step(f"read {paths.stage}"):
            root = stack.root or mounts.enter_context(stack.mounted())
            arguments = (str(root.path), paths, str(directory))
            self._extracted[paths] = root.call(extract, *arguments, is_confined=False)
        return directory
