"""A request's base and source, of each kind: how to fetch one, and whether it has changed.

Network modules are imported inside functions, so that a hit does not spend time loading them.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.cache.bases import Imports, imports_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import TarballValidators, UrlVersion, Validators
from fatsqsh.core.references import BaseImage, LocalFile, RegistryImage, Url
from fatsqsh.core.request import Request
from fatsqsh.sources.changes import Question, tarball_change, urls_change
from fatsqsh.sources.checkout import CheckoutSource, NoSource
from fatsqsh.sources.source import Fetched, Source


def base_source(request: Request) -> Source:
    return image_source(request.base, request)


def image_source(image: BaseImage, request: Request) -> Source:
    if isinstance(image, RegistryImage):
        return RegistryBase(image, request)
    if isinstance(image, LocalFile):
        return LocalBase(image)
    return EmptyBase(request)


def fetch_other_images(request: Request, work: Path) -> dict[str, Fetched]:
    images = request.other_images
    return {name: image_source(images[name], request).fetch(work) for name in images}


def source_to_install(request: Request) -> Source:
    """The source to install. A checkout counts too, since a build gets it as an archive."""
    if request.checkout:
        return CheckoutSource(request.checkout, request)
    if request.tarball is None:
        return NoSource()
    if isinstance(request.tarball, Url):
        return UrlTarball(request.tarball, request)
    return LocalTarball(request.tarball, request)


def change_since(request: Request, validators: Validators | None) -> str:
    """Describe which input has changed since a build saw `validators`, or return ""."""
    if validators is None:
        return ""
    if validators.git != request.git_state:
        return "the checkout's commit or tag has changed"
    # All servers are asked at once, so that several silent ones take no longer than one.
    questions = [partial(base_source(request).change_since, validators)]
    for name, image in request.other_images.items():
        seen = Validators(base=(validators.images or {}).get(name))
        questions.append(partial(image_source(image, request).change_since, seen))
    questions.append(partial(_requirements_change, request, validators.urls))
    with ExitStack() as running:
        asked = [running.enter_context(tasks.Task(question)) for question in questions]
        changes = [source_to_install(request).change_since(validators)]
        changes += [task.result() for task in asked]
    return next(filter(None, changes), "")


def _requirements_change(request: Request, built: Sequence[UrlVersion] | None) -> str:
    if not built:
        return ""
    if request.settings.offline:
        return urls_change(request, built, now={})
    from fatsqsh.sources.remote_versions import versions_now

    return urls_change(request, built, versions_now(request, built))


class LocalBase(NamedTuple):
    reference: LocalFile

    def change_since(self, validators: Validators) -> str:
        return ""  # a changed file has a new key

    def fetch(self, work: Path) -> Fetched:
        # A fallback's node may see another file than the caller did, and that has other layers.
        return Fetched(Path(self.reference.path), LocalFile.at(self.reference.path).identity())

    def require_unchanged(self) -> None:
        _require_unchanged(self.reference)


class EmptyBase(NamedTuple):
    request: Request

    def change_since(self, validators: Validators) -> str:
        return ""

    def fetch(self, work: Path) -> Fetched:
        from fatsqsh.sources.importer import empty_image

        return Fetched(empty_image(Cache.of(self.request.settings), work).path, "scratch")

    def require_unchanged(self) -> None:
        """There is nothing that could change."""


class LocalTarball(NamedTuple):
    reference: LocalFile
    request: Request

    def change_since(self, validators: Validators) -> str:
        """Needed only with --tarball-id. Otherwise a changed file has a new key."""
        if self.request.sha256 or validators.tarball is None:
            return ""
        read = partial(Question(self.request.settings).read, self._sha256)
        return tarball_change(self.request, validators.tarball, self._validators(), read)

    def fetch(self, work: Path) -> Fetched:
        sha256 = self._sha256()
        validators = replace(self._validators(), sha256=sha256)
        return Fetched(Path(self.reference.path), sha256, Validators(tarball=validators))

    def require_unchanged(self) -> None:
        _require_unchanged(self.reference)

    def _sha256(self) -> str:
        from fatsqsh.cache.checksum import hash_range

        path = Path(self.reference.path)
        if path.is_dir():
            message = f"the tarball {path} is a directory; pass it as --source, not --tarball"
            raise Failure(Cause.DOWNLOAD, message)
        if not path.is_file():
            message = f"the tarball {path} does not exist or is not a file; check --tarball"
            raise Failure(Cause.DOWNLOAD, message)
        with open(path, "rb") as file:
            return hash_range(file.fileno(), 0, path.stat().st_size).sha256

    def _validators(self) -> TarballValidators:
        state = self.reference.state
        if state is None:
            return TarballValidators()
        return TarballValidators(self.reference.path, size=state.size, modified=state.mtime)


def _require_unchanged(file: LocalFile) -> None:
    if LocalFile.at(file.path) != file:
        message = f"{file} changed during the build; try again once it is complete"
        raise Failure(Cause.CHANGED, message)


class UrlTarball(NamedTuple):
    reference: Url
    request: Request

    def change_since(self, validators: Validators) -> str:
        if self.request.sha256 or validators.tarball is None:
            return ""
        if self.request.settings.offline:
            return tarball_change(self.request, validators.tarball, TarballValidators())
        from fatsqsh.sources.download import probe_url

        question = Question(self.request.settings)
        probe = partial(probe_url, self.reference, question.seconds)
        now = question.ask(self.reference, probe) or TarballValidators()

        def read_sha256() -> str | None:
            if not now.etag and not now.modified:
                problem = f"{self.reference} has neither an ETag nor a date"
                report.note(f"{problem}, so its contents are compared; --sha256 saves that")
            return question.read(self._sha256)

        return tarball_change(self.request, validators.tarball, now, read_sha256)

    def fetch(self, work: Path) -> Fetched:
        from fatsqsh.sources.download import download_url

        path = work / "tarball"
        with report.step("download"), path.open("wb") as file:
            validators = download_url(self.reference, self.request.settings.network_timeout, file)
        return Fetched(path, validators.sha256, Validators(tarball=validators))

    def require_unchanged(self) -> None:
        """The image carries the validators of what was downloaded, so a change is seen later."""

    def _sha256(self) -> str:
        from fatsqsh.sources.download import download_url

        timeout = self.request.settings.network_timeout
        return download_url(self.reference, timeout, file=None).sha256 or ""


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
