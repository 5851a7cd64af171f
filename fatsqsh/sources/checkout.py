"""A checkout as a source: its snapshot in the cache. Also `NoSource`, for no source."""

from __future__ import annotations

import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import snapshots
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.marks import lease_to_this_job
from fatsqsh.core import context, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove
from fatsqsh.core.manifest import Validators
from fatsqsh.core.request import Checkout, Request
from fatsqsh.core.units import show_some
from fatsqsh.sources.source import Fetched


def keep_snapshot(request: Request) -> Path | None:
    """Find or store the snapshot of the request's checkout. None if no snapshot can be kept.

    Call this as soon as a request misses: before any wait, and before any output, which may go
    to a file in the checkout. A later call stores the snapshot again if it has been removed.
    """
    if request.checkout is None or request.exact:
        return None
    if request.settings.is_private:
        return _shared_snapshot(request)
    earlier = _snapshots_by_key()
    if request.key in earlier and earlier[request.key] is None:
        return None
    refresh = request.settings.refresh and request.key not in earlier
    try:
        earlier[request.key] = _find_or_store(request, request.checkout, refresh)
    except (Failure, OSError) as error:
        report.note(f"no snapshot is kept, so a build reads {request.checkout} itself: {error}")
        earlier[request.key] = None
    return earlier[request.key]


def snapshot_slot(request: Request) -> str:
    """Keep the request's snapshot for a later build, and name it. Empty if it has none."""
    if not keep_snapshot(request):
        return ""
    cache = Cache.of(request.settings)
    name = cache.snapshot(request.snapshot_name).name
    with suppress(Failure):
        cache.with_timeout(lambda: lease_to_this_job(cache, name))
    return name


def _shared_snapshot(request: Request) -> Path | None:
    shared = Cache.of(request.settings).shared
    with suppress(Failure, OSError):
        return snapshots.find(shared, request.snapshot_name) if shared else None
    return None


@context.once_per_call
def _snapshots_by_key() -> dict[str, Path | None]:
    return {}


def _find_or_store(request: Request, checkout: Checkout, refresh: bool) -> Path | None:
    cache = Cache.of(request.settings)
    cache.create()
    name = request.snapshot_name
    found = snapshots.find(cache, name)
    if found and not (refresh and checkout.files is not None):
        return found
    from fatsqsh.sources.scan import archive_of

    require_storable(cache, checkout)
    snapshots.store(cache.made_from(*paths_of(checkout)), name, archive_of(checkout))
    return snapshots.find(cache, name)


class CheckoutSource(NamedTuple):
    checkout: Checkout
    request: Request

    def change_since(self, validators: Validators) -> str:
        return ""  # a changed checkout has a new key

    def fetch(self, work: Path) -> Fetched:
        from fatsqsh.sources.scan import archive_of

        path = self._verified_snapshot()
        if path is None:
            path = work / "checkout.tar"
            with open(path, "wb") as file:
                file.writelines(archive_of(self.checkout))
        return Fetched(path, None)

    def _verified_snapshot(self) -> Path | None:
        """None if there is no snapshot, or it is damaged."""
        from fatsqsh.sources.scan import require_whole_snapshot

        path = keep_snapshot(self.request)
        if path is None:
            return None
        try:
            require_whole_snapshot(path)
        except (Failure, FileNotFoundError) as error:
            report.note(f"{error}; removing it")
            remove(path)
            return None
        return path

    def require_unchanged(self) -> None:
        """The build reads the snapshot, so later changes to the checkout do not matter."""


class NoSource:
    def change_since(self, validators: Validators) -> str:
        return ""

    def fetch(self, work: Path) -> Fetched:
        return Fetched(work, None)

    def require_unchanged(self) -> None:
        """There is nothing that could change."""


def paths_of(checkout: Checkout) -> list[str]:
    return [f"{checkout.path}/{name}" for name in checkout.files or ()]


def require_storable(cache: Cache, checkout: Checkout) -> None:
    """A group that can write the cache can read all of it, so it must not get private files."""
    if checkout.private_files and cache.with_timeout(lambda: cache.mode) & stat.S_IWGRP:
        names = show_some(checkout.private_files)
        problem = f"only you can read {names}, and the cache's group could read a copy"
        advice = "put such a file in .gitignore or .dockerignore, or let the group read it"
        raise Failure(Cause.TARBALL, f"{problem}; {advice}")
