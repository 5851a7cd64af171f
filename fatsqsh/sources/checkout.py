"""A checkout as a source: its snapshot in the cache. Also `NoSource`, for no source."""

from __future__ import annotations

import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fatsqsh.cache import snapshots
from fatsqsh.cache.directory import Cache
from fatsqsh.container.runtime import Mount
from fatsqsh.core import context, report
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import Validators
from fatsqsh.core.request import Checkout, Request
from fatsqsh.core.units import show_some
from fatsqsh.portable.constants import CHECKOUT_VARIABLE, WHOLE_SNAPSHOT_VARIABLE
from fatsqsh.portable.errors import Cause, InstallError
from fatsqsh.sources.source import Fetched

if TYPE_CHECKING:
    from fatsqsh.portable.exchange import JobCheckout


_FEWEST_FILES_SHARED = 200  # a smaller snapshot is not worth a second file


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
        report.note(f"no snapshot is kept, so jobs read {request.checkout} itself: {error}")
        earlier[request.key] = None
    return earlier[request.key]


def snapshot_slot(request: Request) -> str:
    """The name under which the request's snapshot is leased. Empty if it has none."""
    path = keep_snapshot(request)
    return Cache.of(request.settings).snapshot(path.stem).name if path else ""


def job_checkout(request: Request, is_mounted: bool, is_hit: bool = False) -> JobCheckout | None:
    """Describe the checkout for the install script.

    The file names make the script long, so they are left out when the snapshot is mounted.
    """
    checkout = request.checkout
    if checkout is None:
        return None
    from fatsqsh.portable.exchange import JobCheckout

    snapshot = None
    if not is_hit:
        snapshot = keep_snapshot(request)
    names = None
    if not snapshot or not is_mounted:
        names = sorted(checkout.files or ())
    return JobCheckout(checkout.path, str(snapshot or ""), names, checkout.git, checkout.is_live)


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
    found = snapshots.find(cache, name) or snapshots.find_difference(cache, name)
    if found and not (refresh and checkout.files is not None):
        return found
    from fatsqsh.sources.scan import archive_of

    require_storable(cache, checkout)
    cache = cache.made_from(*paths_of(checkout))
    files = checkout.files or {}
    # Without --layered, a job's own `srun` line may mount just the one file that lookup names.
    is_shared = request.settings.layered and len(files) >= _FEWEST_FILES_SHARED
    if is_shared and not refresh:
        difference = snapshots.name_of_difference(name)
        if earlier := snapshots.link_nearest(cache, difference, files):
            snapshots.store(cache, difference, archive_of(checkout, earlier))
            return snapshots.find_difference(cache, name)
    snapshots.store(cache, name, archive_of(checkout))
    if is_shared:
        snapshots.remember_files(cache, name, files)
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
        """The verified snapshot. A damaged one is stored again, if this call has the checkout."""
        from fatsqsh.portable.unpack import require_whole_snapshot

        path = keep_snapshot(self.request)
        if path is None:
            return None
        files = snapshots.files_of(path)
        try:
            for file in files:
                require_whole_snapshot(file)
        except (InstallError, FileNotFoundError) as error:
            report.note(f"{error}; removing it")
            for file in files:
                file.unlink(missing_ok=True)
            return keep_snapshot(self.request)
        return path

    def require_unchanged(self) -> None:
        """The build reads the snapshot, so later changes to the checkout do not matter."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        from fatsqsh.container.site import mount_path

        snapshot = keep_snapshot(self.request)
        paths = snapshots.files_of(snapshot) if snapshot else [Path(self.checkout.path)]
        variables = zip([CHECKOUT_VARIABLE, WHOLE_SNAPSHOT_VARIABLE], paths, strict=False)
        return {name: mount_path(str(path), mounts) for name, path in variables}


class NoSource:
    def change_since(self, validators: Validators) -> str:
        return ""

    def fetch(self, work: Path) -> Fetched:
        return Fetched(work, None)

    def require_unchanged(self) -> None:
        """There is nothing that could change."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        return {}


def paths_of(checkout: Checkout) -> list[str]:
    return [f"{checkout.path}/{name}" for name in checkout.files or ()]


def require_storable(cache: Cache, checkout: Checkout) -> None:
    """A group that can write the cache can read all of it, so it must not get private files."""
    if checkout.private_files and cache.with_timeout(lambda: cache.mode) & stat.S_IWGRP:
        names = show_some(checkout.private_files)
        problem = f"only you can read {names}, and the cache's group could read a copy"
        advice = "have git ignore such a file, or let the group read it"
        raise Failure(Cause.TARBALL, f"{problem}; {advice}")
