"""Gets and unpacks the tarball, or a checkout's snapshot, and plans its install."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from fatsqsh.core import context, report, tasks
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree
from fatsqsh.core.request import Request
from fatsqsh.portable.archives import ZIP_MAGICS
from fatsqsh.portable.constants import WHOLE_SNAPSHOT_SUFFIX
from fatsqsh.portable.errors import InstallError
from fatsqsh.portable.plan import Plan
from fatsqsh.portable.unpack import require_sha256, unpack, unpack_snapshot
from fatsqsh.sources.download import GrowingFile
from fatsqsh.sources.files import LocalTarball, UrlTarball
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.staleness import tarball_source


class Tarball(NamedTuple):
    tree: Path
    plan: Plan
    sha256: str | None  # None for a checkout, or no source


def get_tarball(request: Request, work: Path, on_fetched: Callable[[Fetched], None]) -> Tarball:
    """Fetch, hash and unpack at the same time. The plan is read only once the checksum matches."""
    with _as_failure():
        return _Unpacker(request, work, on_fetched).get()


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except InstallError as error:
        raise Failure(error.cause, str(error)) from None


class _Unpacker:
    def __init__(self, request: Request, work: Path, on_fetched: Callable[[Fetched], None]) -> None:
        self.request = request
        self.work = work
        self.tree = work / "tree"
        self.on_fetched = on_fetched

    def get(self) -> Tarball:
        source = tarball_source(self.request)
        if isinstance(source, UrlTarball):
            return self._download(source)
        if isinstance(source, LocalTarball) and Path(source.reference.path).is_file():
            with tasks.Task(
                partial(self._unpack, Path(source.reference.path), self.tree)
            ) as unpacking:
                return self._finish(source.fetch(self.work), unpacking.result)
        return self._open(source.fetch(self.work))

    def _open(self, fetched: Fetched) -> Tarball:
        if self.request.source is None:
            self.on_fetched(fetched)
            self.tree.mkdir()
            return self._planned(None)
        if self.request.checkout:
            whole = fetched.path.with_suffix(WHOLE_SNAPSHOT_SUFFIX)
            unpacking = partial(unpack_snapshot, fetched.path, whole, self.tree, self._unpack)
            return self._finish(fetched, unpacking)
        return self._finish(fetched, partial(self._unpack, fetched.path, self.tree))

    def _download(self, source: UrlTarball) -> Tarball:
        growing = GrowingFile(self.work / "tarball")
        with tasks.Task(partial(self._unpack_growing, growing)) as unpacking:
            fetched = source.download(growing.path, growing.writer())
            growing.complete()

            def finish_unpacking() -> None:
                unpacking.wait()
                if growing.has_started_over:
                    remove_tree(self.tree)
                    self._unpack(growing.path, self.tree)
                else:
                    unpacking.result()

            return self._finish(fetched, finish_unpacking)

    def _unpack_growing(self, growing: GrowingFile) -> None:
        with growing.reader() as file:
            may_be_zip = file.read(max(map(len, ZIP_MAGICS))).startswith(ZIP_MAGICS)
        while may_be_zip and not growing.is_complete:  # a zip's table of contents comes last
            growing.wait_for_more()
        self._unpack(growing.path, self.tree, growing.reader)

    def _unpack(
        self, archive: Path, tree: Path, reader: Callable[[], IO[bytes]] | None = None
    ) -> None:
        settings = self.request.settings
        limits = (settings.max_unpacked_size, settings.max_members)
        unpack(archive, tree, *limits, tasks.checkpoint, reader)

    def _finish(self, fetched: Fetched, finish_unpacking: Callable[[], None]) -> Tarball:
        self.on_fetched(fetched)
        step = "unpack checkout"
        sha256 = None
        if self.request.tarball:
            step = "unpack tarball"
            sha256 = str(fetched.content_id)
            require_sha256(sha256, self.request.sha256)
        with report.step(step):
            finish_unpacking()
            if fetched.path.parent == self.work:  # a temporary copy that is no longer needed
                tasks.Task(fetched.path.unlink)
            return self._planned(sha256)

    def _planned(self, sha256: str | None) -> Tarball:
        checkout = self.request.checkout
        origin = checkout.origin if checkout else None
        plan = Plan(self.tree, self.request.recipe.install, context.environ(), origin)
        return Tarball(self.tree, plan, sha256)
