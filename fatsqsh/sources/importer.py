"""Imports a registry image into the cache, once for all the builds that need it."""

from __future__ import annotations

import tempfile
from functools import cached_property
from pathlib import Path

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Slot
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.runtime import Pull, Runtime
from fatsqsh.container.site import ACCESS_TOKEN, IDENTITY_TOKEN
from fatsqsh.core import report, tasks
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree, unique
from fatsqsh.core.manifest import ImportFacts, Stamp
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import Request, RuntimeName
from fatsqsh.portable.download import Patience
from fatsqsh.portable.errors import Cause
from fatsqsh.sources.changes import PROBE_SECONDS
from fatsqsh.sources.credentials import Login
from fatsqsh.sources.registry import Registry

_RETRY_PAUSES = (1, 3)


class Importer:
    def __init__(self, request: Request, image: RegistryImage, is_patient: bool = True) -> None:
        """A caller that has an earlier import need not wait for a registry that is slow or busy."""
        self.request = request
        self.image = image
        if is_patient:
            timeout = request.settings.network_timeout
            self.registry = Registry(image, request.arch, timeout, Patience())
        else:
            self.registry = Registry(image, request.arch, PROBE_SECONDS)
        self.digest: str | None = None
        self.problem = ""

    @cached_property
    def runtime(self) -> Runtime:
        return choose_runtime(self.request.settings.runtime)

    def imported(self, imports: Imports, work: Path) -> Entry:
        if self.image.pinned:
            return self._import_into(imports.slot(self.image.version), imports.cache, work)
        self._resolve_digest(known=imports.last_digest().digest)
        if self.digest:
            imports.note_digest(self.digest)
            return self._import_into(imports.slot(self.digest), imports.cache, work)

        earlier = imports.best()
        if not earlier:
            return self._import_into(imports.slot(None), imports.cache, work)
        if self.request.settings.refresh:
            # The registry gave no digest, so only a new import shows whether the tag has moved.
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
            if not self.digest:
                self._resolve_digest()  # which also finds out whether the image needs a login
            cache.hides_from_others = self.registry.login is not None
            with staging(claim) as staged:
                self.pull(staged.path, work)
                staged.seal(slot, Stamp(imported=ImportFacts(str(self.image), digest)))
                return publish(staged, slot)

        return use(cache, slot) or one_at_a_time(cache, slot.name, lambda: use(cache, slot), make)

    def pull(self, output: Path, work: Path) -> None:
        """Import the image in up to three tries, which share their downloaded layers."""
        pull_dir = Path(tempfile.mkdtemp(prefix="import-", dir=work))
        try:
            with report.step("import"):
                self._pull_with_retries(output, pull_dir)
        finally:
            remove_tree(pull_dir)

    def _pull_with_retries(self, output: Path, pull_dir: Path) -> None:
        for pause in (*_RETRY_PAUSES, None):
            try:
                self.runtime.pull(self._next_pull(), output, pull_dir)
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
        """Pull by digest when it is known, in case the tag moves during the import."""
        if not self.digest:
            self._resolve_digest()
        image = self.image._replace(version=self.digest or self.image.version)
        login = self.registry.login
        if login and login.user == IDENTITY_TOKEN and self.runtime.name == RuntimeName.ENROOT:
            # Enroot cannot trade an identity token for an access token, so we do.
            login = Login(ACCESS_TOKEN, self.registry.access_token())
        return Pull(image, self.request.arch, login, self.registry.plain_http)

    def _resolve_digest(self, known: str | None = None) -> None:
        """Ask for the digest. If that fails, the runtime may still pull from a site mirror."""
        try:
            self.digest = self.registry.digest(known)
            self.problem = ""
        except Failure as failure:
            if failure.cause != Cause.REGISTRY:
                raise
            self.problem = str(failure)
