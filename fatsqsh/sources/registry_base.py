"""Bases that are imported from a registry. A hit should not wait for requests to load."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import lease_to_this_job
from fatsqsh.model.manifest import Validators
from fatsqsh.model.references import RegistryImage
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.validators import PROBE_SECONDS, ask_briefly
from fatsqsh.support.units import HOUR


class RegistryBase(NamedTuple):
    reference: RegistryImage
    request: Request

    def change_since(self, validators: Validators) -> str:
        if self.reference.pinned or validators.base is None:
            return ""
        if self._digest_now() in (None, validators.base):
            return ""
        return f"the tag {self.reference} has moved"

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        from fatsqsh.sources.importer import Importer

        importer = Importer(self.request, self.reference)
        if not use_cache:
            importer.pull(work / "base.sqsh", work)
            return Fetched(work / "base.sqsh", importer.digest)
        entry = importer.imported(self._imports(), work)
        digest = entry.stamp.digest
        return Fetched(entry.path, digest or entry.id, Validators(base=digest))

    def require_unchanged(self) -> None:
        """An import is named by its digest, and is never replaced."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        """An earlier import if there is one, which spares each node its own."""
        imports = self._imports()
        best = imports.best()
        if best is None:
            return {"FATSQSH_IMAGE": self.reference.address}
        lease_to_this_job(imports.cache, best.slot.name)
        return {"FATSQSH_IMAGE": str(best.slot.path)}

    def _imports(self) -> Imports:
        return Imports(Cache.of(self.request.settings), self.reference, self.request.arch)

    def _digest_now(self) -> str | None:
        imports = self._imports()
        last = imports.last_digest()
        if last.digest and abs(time.time() - last.time) < HOUR:
            return last.digest
        from fatsqsh.sources.registry import Registry

        arch = self.request.arch
        digest = ask_briefly(lambda: Registry(self.reference, arch, PROBE_SECONDS).digest())
        if digest:
            imports.note_digest(digest)
        return digest or last.digest  # silence does not undo a move that has been seen
