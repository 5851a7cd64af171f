"""Gets and unpacks the tarball, or a checkout's snapshot, and plans its install."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from fatsqsh.guest.archives import zips
from fatsqsh.guest.archives.unpack import unpack
from fatsqsh.guest.errors import InstallError
from fatsqsh.guest.in_job.download import require_sha256
from fatsqsh.guest.planning.plan import Plan
from fatsqsh.model.request import Request
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.sources import tarball_source
from fatsqsh.sources.arriving import Arriving
from fatsqsh.sources.local import LocalTarball
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.url import UrlTarball
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure


class Tarball(NamedTuple):
    tree: Path
    plan: Plan
    sha256: str | None  # None for a checkout, or no source


def get_tarball(request: Request, work: Path, on_fetched: Callable[[Fetched], None]) -> Tarball:
    """It is unpacked while it arrives and is hashed, but not looked at until its checksum holds."""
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
            with tasks.Task(partial(self._unpack, Path(source.reference.path))) as unpacking:
                return self._finish(source.fetch(self.work), unpacking.result)
        return self._open(source.fetch(self.work))

    def _open(self, fetched: Fetched) -> Tarball:
        if self.request.source is None:
            self.on_fetched(fetched)
            self.tree.mkdir()
            return self._planned(None)
        return self._finish(fetched, partial(self._unpack, fetched.path))

    def _download(self, source: UrlTarball) -> Tarball:
        arriving = Arriving(self.work / "tarball")
        with tasks.Task(partial(self._unpack_arriving, arriving)) as unpacking:
            fetched = source.download(arriving.path, arriving.writer())
            arriving.complete()

            def finish_unpacking() -> None:
                unpacking.wait()
                if arriving.has_started_over:
                    remove_tree(self.tree)
                    self._unpack(arriving.path)
                else:
                    unpacking.result()

            return self._finish(fetched, finish_unpacking)

    def _unpack_arriving(self, arriving: Arriving) -> None:
        with arriving.reader() as file:
            may_be_zip = file.read(max(map(len, zips.MAGICS))).startswith(zips.MAGICS)
        while may_be_zip and not arriving.is_complete:  # its table of contents comes last
            arriving.wait_for_news()
        self._unpack(arriving.path, arriving.reader)

    def _unpack(self, archive: Path, reader: Callable[[], IO[bytes]] | None = None) -> None:
        settings = self.request.settings
        limits = (settings.max_unpacked_size, settings.max_members)
        unpack(archive, self.tree, *limits, tasks.checkpoint, reader)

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
            if fetched.path.parent == self.work:  # a download, which has served its purpose
                tasks.Task(fetched.path.unlink)
            return self._planned(sha256)

    def _planned(self, sha256: str | None) -> Tarball:
        plan = Plan(self.tree, self.request.recipe.install, context.environ())
        return Tarball(self.tree, plan, sha256)
