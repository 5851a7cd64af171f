"""Imports a registry image into the cache, once for all the builds that need it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fatsqsh.cache.bases import Imports, Tag
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.directory import Cache, Readers
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Slot
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.cache.registry_layers import RegistryLayers
from fatsqsh.cache.step_answers import once_per_step
from fatsqsh.container import mksquashfs
from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.runtime import Pull, Runtime
from fatsqsh.container.site import ACCESS_TOKEN, IDENTITY_TOKEN, enroot_setting
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import unique
from fatsqsh.core.manifest import Stamp
from fatsqsh.core.records import Record
from fatsqsh.core.references import RegistryImage
from fatsqsh.core.request import Request, RuntimeName
from fatsqsh.sources.credentials import Login
from fatsqsh.sources.registry import Registry
from fatsqsh.squashfs.image import LIKE_ENROOT

_RETRY_PAUSES = (1, 3)


class _TagAnswer(Record):
    digest: str | None = None
    problem: str = ""  # why the registry did not answer; the digest is then the last one seen


class Importer:
    def __init__(self, request: Request, image: RegistryImage, wait_if_busy: bool = True) -> None:
        """A caller that has an earlier import does not retry a registry that is down or busy."""
        self.request = request
        self.image = image
        timeout = request.settings.network_timeout
        self.registry = Registry(image, request.arch, timeout, wait_if_busy=wait_if_busy)
        self.digest: str | None = None
        self.problem = ""
        self._has_contact = False

    @tasks.lazy_property
    def runtime(self) -> Runtime:
        return choose_runtime(self.request.settings.runtime)

    def imported(self, imports: Imports, for_step: bool = False) -> Entry:
        """With `for_step`, all the nodes of this job step get the same digest."""
        if self.image.pinned:
            return self._import_into(imports.slot(self.image.version), imports.cache)
        ask = partial(self._follow_tag, imports)
        if for_step:
            seconds = self.registry.timeout + imports.cache.timeout
            answer = once_per_step(imports.cache, imports.name, _TagAnswer, ask, seconds)
        else:
            answer = ask()
        self.digest = answer.digest
        self.problem = answer.problem
        if self.digest and not self.problem:
            return self._import_into(imports.slot(self.digest), imports.cache)

        earlier = imports.best(self.digest)
        if not earlier:
            return self._import_into(imports.slot(self.digest), imports.cache)
        if self.problem and self.request.settings.refresh:
            # The registry gave no digest, so only a new import shows whether the tag has moved.
            self.digest = None
            try:
                entry = self._import_into(imports.slot(unique()), imports.cache)
                imports.note(Tag(self.digest))
                return entry
            except Failure as failure:
                if failure.cause != Cause.IMPORT:
                    raise
        if self.problem:
            report.note(f"{self.problem}; using the earlier import")
        return earlier.entry

    def _follow_tag(self, imports: Imports) -> _TagAnswer:
        """Without an answer, the tag counts as pointing where it was last seen to."""
        settings = self.request.settings
        if settings.offline and not settings.refresh and imports.cache.with_timeout(imports.best):
            return _TagAnswer(imports.last_seen().digest)
        imports.begin_question()
        with self._noting_problems():
            self.registry.follow_tag(imports)
        return _TagAnswer(imports.last_seen().digest, self.problem)

    def _import_into(self, slot: Slot, cache: Cache) -> Entry:
        digest = self.digest
        if self.image.pinned:
            digest = self.image.version

        def make(claim: Claim) -> Entry:
            self._contact_registry()
            if self.registry.needs_a_login():
                cache.restrict(Readers.GROUP)
            with self._scratch() as scratch:
                layers = RegistryLayers(cache, self.runtime.name, self.runtime.downloads(scratch))
                layers.lend()
                with staging(claim) as staged:
                    self._pull_with_retries(staged.path, scratch, layers)
                    staged.seal(slot, Stamp(image=str(self.image), digest=digest))
                    entry = publish(staged, slot)
                layers.keep(slot)
                return entry

        return use(cache, slot) or one_at_a_time(cache, slot.name, lambda: use(cache, slot), make)

    def _scratch(self) -> AbstractContextManager[Path]:
        """An import unpacks every layer, and sites name a disk that is large enough for that."""
        return work_directory(self.request.settings.work_dir or enroot_setting("ENROOT_TEMP_PATH"))

    def _pull_with_retries(self, output: Path, scratch: Path, layers: RegistryLayers) -> None:
        """Three tries, which share their downloads. The last one trusts none of the cache's."""
        with report.step("import"):
            for pause in _RETRY_PAUSES:
                if not (failure := self._try_to_pull(output, scratch)):
                    return
                report.note(f"{failure}; trying again")
                tasks.sleep(pause)
            layers.withdraw()
            if failure := self._try_to_pull(output, scratch):
                message = f"cannot import {self.image} in three tries: {self.problem or failure}"
                raise Failure(Cause.IMPORT, message, failure.output)

    def _try_to_pull(self, output: Path, scratch: Path) -> Failure | None:
        try:
            self.runtime.pull(self._next_pull(), output, scratch)
        except Failure as failure:
            if failure.cause != Cause.IMPORT:
                raise
            return failure
        return None

    def _next_pull(self) -> Pull:
        """Pull by digest when it is known, in case the tag moves during the import."""
        self._contact_registry()
        image = replace(self.image, version=self.digest or self.image.version)
        login = self.registry.login
        if login and login.user == IDENTITY_TOKEN and self.runtime.name == RuntimeName.ENROOT:
            # Enroot cannot trade an identity token for an access token, so we do.
            login = Login(ACCESS_TOKEN, self.registry.access_token())
        return Pull(image, self.request.arch, login, self.registry.plain_http)

    def _contact_registry(self) -> None:
        """Find out which login the registry takes, and the digest if that is not known yet."""
        if self.digest and self._has_contact:
            return
        with self._noting_problems():
            if self.digest:
                self.registry.listed_digest()
            else:
                self.digest = self.registry.resolve(self.image.version).digest

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        """If the registry does not answer, the runtime may still pull from a site's mirror."""
        try:
            yield
            self._has_contact = True
            self.problem = ""
        except Failure as failure:
            if failure.cause != Cause.REGISTRY:
                raise
            self.problem = str(failure)


def empty_image(cache: Cache, work: Path) -> Entry:
    """The base of a Dockerfile's `FROM scratch`, which the cache keeps as it does an import."""
    slot = cache.base(f"{'0' * 16}-0")

    def make(claim: Claim) -> Entry:
        directory = work / f"empty-{unique()}"
        directory.mkdir()
        directory.chmod(0o755)
        with staging(claim) as staged:
            mksquashfs.pack(directory, staged.path, LIKE_ENROOT)
            staged.seal(slot, Stamp(image="scratch"))
            return publish(staged, slot)

    return use(cache, slot) or one_at_a_time(cache, slot.name, lambda: use(cache, slot), make)
