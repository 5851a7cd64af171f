"""Bases from a registry. The client is imported lazily, so a hit does not load `requests`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.bases import Imports, imports_of
from fatsqsh.cache.entry import Entry
from fatsqsh.core import tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import Validators
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import Request
from fatsqsh.sources.changes import Question
from fatsqsh.sources.source import Fetched


class RegistryBase(NamedTuple):
    reference: RegistryImage
    request: Request

    def change_since(self, validators: Validators) -> str:
        if self.reference.pinned:
            return ""
        if not self.request.settings.offline:
            self._ask()
        if self._imports().last_seen().digest in (None, validators.base):
            return ""
        self._imports().keep_record()
        return f"the tag {self.reference} has moved"

    def check_import(self) -> None:
        """Ask about the tag before a job gets its cached import, unless this call has asked."""
        if self.reference.pinned or self.request.settings.offline:
            return
        with suppress(Failure, OSError):
            if not self._imports().was_asked_about and self._has_imports():
                self._ask()

    def fetch(self, work: Path) -> Fetched:
        from fatsqsh.sources.importer import Importer

        entry = self._shared_import()
        if entry is None:
            entry = Importer(self.request, self.reference).imported(self._imports())
        digest = entry.stamp.digest
        return Fetched(entry.path, digest or entry.id, Validators(base=digest))

    def _shared_import(self) -> Entry | None:
        """For a private cache: the import that the shared one has of the tag's latest digest."""
        shared = self._imports().cache.shared
        with suppress(Failure, OSError):
            if shared and (best := Imports(shared, self.reference, self.request.arch).best()):
                return best.entry
        return None

    def require_unchanged(self) -> None:
        """An import is named by its digest, and is never replaced."""

    def imported_or_address(self) -> str:
        """Prefer a cached import, so that each node does not have to import the base itself."""
        best = self._imports().best()
        return str(best.slot.path) if best else self.reference.address

    def _imports(self) -> Imports:
        return imports_of(self.request.settings, self.reference, self.request.arch)

    def _has_imports(self) -> bool:
        """A cache that hangs may be why the job gets the base, so it has little time."""
        late = Failure(Cause.TIMEOUT, "no answer")
        return tasks.within(1, late, self._imports().exist)

    def _ask(self) -> None:
        """Bring the tag's record up to date, as far as the registry answers in time."""
        from fatsqsh.sources.registry import Registry  # first, so that it takes none of the time

        question = Question(self.request.settings)
        imports = self._imports()
        imports.begin_question()

        def ask() -> str | None:
            return Registry(self.reference, self.request.arch, question.seconds).follow_tag(imports)

        question.ask(self.reference, ask)
