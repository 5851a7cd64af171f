"""Imports a registry image into the cache, once for all the builds that need it."""

from __future__ import annotations

import tempfile
from pathlib import Path

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Cache, Slot, unique
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.network.patience import Patience
from fatsqsh.model.manifest import Stamp
from fatsqsh.model.references import RegistryImage
from fatsqsh.model.request import Request, RuntimeName
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.protocol import Pull
from fatsqsh.runtime.registry_access import ACCESS_TOKEN, IDENTITY_TOKEN
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.sources.credentials import Login
from fatsqsh.sources.registry import Registry
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure

_PAUSES = (1, 3)


class Importer:
    def __init__(self, request: Request, image: RegistryImage) -> None:
        self.request = request
        self.image = image
        self.runtime = choose_runtime(request.settings.runtime)
        self.registry = Registry(image, request.arch, request.settings.network_timeout, Patience())
        self.digest: str | None = None
        self.problem = ""

    def imported(self, imports: Imports, work: Path) -> Entry:
        if self.image.pinned:
            return self._import_into(imports.slot(self.image.version), imports.cache, work)
        self._resolve()
        if self.digest:
            imports.note_digest(self.digest)
            return self._import_into(imports.slot(self.digest), imports.cache, work)

        earlier = imports.best()
        if not earlier:
            return self._import_into(imports.slot(None), imports.cache, work)
        if self.request.settings.refresh:
            # Only the runtime can tell now whether the tag has moved, and only by importing.
            try:
                entry = self._import_into(imports.slot(unique()), imports.cache, work)
                imports.note_digest(self.digest)
                return entry
            except Failure as failure:
                if failure.cause != Cause.IMPORT:
                    raise
        report.note(f"{self.problem}; using the earlier import")
        return earlier.entry

    def _import_into(self, slot: Slot, cache: Cache, work: Path) -> Entry:
        digest = self.digest
        if self.image.pinned:
            digest = self.image.version

        def make(claim: Claim) -> Entry:
            with staging(claim) as staged:
                self.pull(staged.path, work)
                staged.seal(slot, Stamp(image=str(self.image), digest=digest))
                return publish(staged, slot)

        return use(cache, slot) or one_at_a_time(cache, slot.name, lambda: use(cache, slot), make)

    def pull(self, output: Path, work: Path) -> None:
        """Three tries, which share the layers that they download."""
        private = Path(tempfile.mkdtemp(prefix="import-", dir=work))
        try:
            with report.step("import"):
                self._pull_with_retries(output, private)
        finally:
            remove_tree(private)

    def _pull_with_retries(self, output: Path, private: Path) -> None:
        for pause in (*_PAUSES, None):
            try:
                self.runtime.pull(self._next_pull(), output, private)
                return
            except Failure as failure:
                if failure.cause != Cause.IMPORT:
                    raise
                if pause is None:
                    problem = self.problem or failure
                    message = f"cannot import {self.image} in three tries: {problem}"
                    raise Failure(Cause.IMPORT, message, failure.output) from None
                report.note(f"{failure}; trying again")
                tasks.sleep(pause)

    def _next_pull(self) -> Pull:
        """By digest where that is known, in case the tag moves meanwhile."""
        if not self.digest:
            self._resolve()
        image = self.image._replace(version=self.digest or self.image.version)
        login = self.registry.login
        if login and login.user == IDENTITY_TOKEN and self.runtime.name == RuntimeName.ENROOT:
            # Enroot cannot trade an identity token for access, so that is done for it.
            login = Login(ACCESS_TOKEN, self.registry.access_token())
        return Pull(image, self.request.arch, login, self.registry.plain_http)

    def _resolve(self) -> None:
        """A failure is not the end: the runtime may get through, by a mirror of the site's."""
        try:
            self.digest = self.registry.digest()
            self.problem = ""
        except Failure as failure:
            if failure.cause != Cause.REGISTRY:
                raise
            self.problem = str(failure)
