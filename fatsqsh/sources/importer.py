"""Imports a registry image into the cache, once for all the builds that need it."""

from __future__ import annotations

import tempfile
from pathlib import Path

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import Stamp
from fatsqsh.model.references import RegistryImage
from fatsqsh.model.request import Request
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.protocol import Pull
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.sources.registry import Registry
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure

_PAUSES = (1, 3)


class Importer:
    def __init__(self, request: Request, image: RegistryImage) -> None:
        self.request = request
        self.image = image
        self.runtime = choose_runtime(request.settings.runtime)
        self.registry = Registry(image, request.arch, request.settings.network_timeout)
        self.digest: str | None = None
        self.problem = ""

    def imported(self, imports: Imports, work: Path) -> Entry:
        cache = imports.cache
        if not self.image.pinned:
            self._resolve()
            if self.digest:
                imports.note_digest(self.digest)
            elif best := imports.best():
                report.note(f"{self.problem}; using the earlier import")
                return best.entry
        digest = self.image.version if self.image.pinned else self.digest
        slot = imports.slot(digest)

        def make(claim: Claim) -> Entry:
            with staging(claim) as staged:
                self.pull(staged.path, work)
                staged.seal(slot, Stamp(image=str(self.image), digest=digest))
                return publish(staged, slot)

        return use(cache, slot) or one_at_a_time(cache, slot.name, lambda: use(cache, slot), make)

    def pull(self, output: Path, work: Path) -> None:
        """Three tries, by digest where it is known, in case the tag moves meanwhile."""
        with report.step("import"):
            for pause in (*_PAUSES, None):
                if not self.digest:
                    self._resolve()
                image = self.image._replace(version=self.digest or self.image.version)
                private = Path(tempfile.mkdtemp(prefix="import-", dir=work))
                try:
                    pull = Pull(
                        image, self.request.arch, self.registry.login, self.registry.plain_http
                    )
                    self.runtime.pull(pull, output, private)
                    return
                except Failure as failure:
                    if failure.cause != Cause.IMPORT:
                        raise
                    if pause is None:
                        message = (
                            f"cannot import {self.image} in three tries: {self.problem or failure}"
                        )
                        raise Failure(Cause.IMPORT, message, failure.output) from None
                    report.note(f"{failure}; trying again")
                    tasks.sleep(pause)
                finally:
                    remove_tree(private)

    def _resolve(self) -> None:
        """A failure is not the end: the runtime may get through, by a mirror of the site's."""
        try:
            self.digest = self.registry.digest()
            self.problem = ""
        except Failure as failure:
            if failure.cause != Cause.REGISTRY:
                raise
            self.problem = str(failure)
