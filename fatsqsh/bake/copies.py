"""Copies the blocks of a base or a layer into the staged image, in the background."""

from __future__ import annotations

import os

from fatsqsh.cache import checksum
from fatsqsh.cache.publish import Staged
from fatsqsh.model.manifest import Part
from fatsqsh.runtime.workdir import is_local
from fatsqsh.squashfs.copy import copy_start
from fatsqsh.squashfs.graft import Extent
from fatsqsh.squashfs.superblock import LAYOUT
from fatsqsh.support import report, tasks


class Copy(tasks.Task[Part]):
    """Its result is the checksum of the extent, at the place where it now lies."""

    def __init__(self, extent: Extent, staged: Staged, step: str, is_reused: bool = True) -> None:
        self._extent = extent
        self._cache = staged.claim.cache
        self._step = step
        self._is_reused = is_reused
        # Descriptors of its own, since it may outlive the build if the file system hangs.
        self._source = os.dup(extent.image.descriptor)
        self._output = os.dup(staged.descriptor)
        super().__init__(self._copy_and_hash, grace=5)

    def _copy_and_hash(self) -> Part:
        try:
            with tasks.Task(self._hash) as hashing:
                with report.step(self._step):
                    self._copy()
                part = hashing.result()
                return part._replace(offset=self._extent.offset + part.offset)
        finally:
            os.close(self._source)
            os.close(self._output)

    def _copy(self) -> None:
        _, offset, length = self._extent
        done = 0
        local = is_local(self._cache.root)
        for count in copy_start(self._source, length, self._output, offset, local):
            tasks.checkpoint()
            done += count
            report.progress(self._step, done, length)
        os.fdatasync(self._output)  # now, while the installer runs, it costs no time

    def _hash(self) -> Part:
        """All but the superblock, which the graft replaces."""
        start = LAYOUT.size
        length = self._extent.length - start
        if not self._is_reused:
            return checksum.hash_range(self._source, start, length)
        path = self._extent.image.path
        return checksum.remembered(self._cache, path, self._source, start, length)
