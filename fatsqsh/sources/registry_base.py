"""Bases from a registry. The client is imported lazily, so a hit does not load `requests`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.marks import lease_to_this_job
from fatsqsh.container.runtime import Mount
from fatsqsh.core.manifest import Validators
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import Request
from fatsqsh.core.units import HOUR
from fatsqsh.sources.changes import PROBE_SECONDS, ask_briefly
from fatsqsh.sources.source import Fetched


class RegistryBase(NamedTuple):
    reference: RegistryImage
    request: Request

    def change_since(self, validators: Validators, may_ask: bool) -> str:
        if self.reference.pinned or validators.base is None:
            return ""
        if self._digest_now(may_ask) in (None, validators.base):
            return ""
        return f"the tag {self.reference} has moved"

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        from fatsqsh.sources.importer import Importer

        importer = Importer(self.request, self.reference)
        if not use_cache:
            importer.pull(work / "base.sqsh", work)
            return Fetched(work / "base.sqsh", importer.digest)
        entry = importer.imported(self._imports(), work)
        digest = entry.stamp.imported.digest
        return Fetched(entry.path, digest or entry.id, Validators(base=digest))

    def require_unchanged(self) -> None:
        """An import is named by its digest, and is never replaced."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        """Prefer a cached import, so that each node does not have to import the base itself."""
        imports = self._imports()
        best = imports.best()
        if best is None:
            return {"FATSQSH_IMAGE": self.reference.address}
        lease_to_this_job(imports.cache, best.slot.name)
        return {"FATSQSH_IMAGE": str(best.slot.path)}

    def _imports(self) -> Imports:
        return Imports(Cache.of(self.request.settings), self.reference, self.request.arch)

    def _digest_now(self, may_ask: bool) -> str | None:
        imports = self._imports()
        last = imports.last_digest()
        if not may_ask or (last.digest and abs(time.time() - last.time) < HOUR):
            return last.digest
        from fatsqsh.sources.registry import Registry

        arch = self.request.arch
        digest = ask_briefly(lambda: Registry(self.reference, arch, PROBE_SECONDS).digest())
        if digest:
            imports.note_digest(digest)
        return digest or last.digest  # without an answer, keep the last digest seen
