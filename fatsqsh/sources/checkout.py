"""A checkout as the source of a build or a fallback, and the absence of any source."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fatsqsh.cache import snapshots
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.source_variables import CHECKOUT_VARIABLE
from fatsqsh.model.checkout import Checkout
from fatsqsh.model.manifest import Validators
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount
from fatsqsh.sources.source import Fetched
from fatsqsh.support import context, report
from fatsqsh.support.errors import Failure

if TYPE_CHECKING:
    from fatsqsh.guest.request import JobCheckout


def keep_snapshot(request: Request) -> Path | None:
    """The snapshot of the request's checkout, made if need be. None where none can be kept.

    Call it as soon as a request is known to miss: before any wait, and before any output, which
    may go to a file in the checkout. Later calls give the same answer.
    """
    if request.checkout is None:
        return None
    kept = _kept_snapshots()
    if request.key not in kept:
        try:
            kept[request.key] = _find_or_store(request, request.checkout)
        except (Failure, OSError) as error:
            report.note(f"no snapshot is kept, so jobs read {request.checkout} itself: {error}")
            kept[request.key] = None
    return kept[request.key]


def job_checkout(request: Request, is_mounted: bool, is_hit: bool = False) -> JobCheckout | None:
    """What the install script knows of the checkout.

    The names of its files make the script long, so they are left out if we mount the snapshot.
    """
    checkout = request.checkout
    if checkout is None:
        return None
    from fatsqsh.guest.request import JobCheckout
    from fatsqsh.sources.snapshot import time_of

    snapshot = None
    if not is_hit:
        snapshot = keep_snapshot(request)
    names = None
    if not snapshot or not is_mounted:
        names = sorted(checkout.files or ())
    return JobCheckout(checkout.path, str(snapshot or ""), names, time_of(checkout))


@context.once_per_call
def _kept_snapshots() -> dict[str, Path | None]:
    return {}


def _find_or_store(request: Request, checkout: Checkout) -> Path | None:
    from fatsqsh.sources.snapshot import archive_of

    cache = Cache.of(request.settings)
    cache.create()
    is_renewed = request.settings.refresh and checkout.files is not None
    if is_renewed or not snapshots.find(cache, request.key):
        snapshots.store(cache, request.key, archive_of(checkout))
    return snapshots.find(cache, request.key)


class CheckoutSource(NamedTuple):
    checkout: Checkout
    request: Request

    def change_since(self, validators: Validators) -> str:
        return ""  # a changed checkout has a new key

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        from fatsqsh.sources.snapshot import archive_of

        path = keep_snapshot(self.request)
        if path is None or not path.exists():
            path = work / "checkout.tar"
            with open(path, "wb") as file:
                file.writelines(archive_of(self.checkout))
        return Fetched(path, None)

    def require_unchanged(self) -> None:
        """What is built is the snapshot, whatever becomes of the checkout."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        from fatsqsh.runtime.host_mounts import mount_path

        path = keep_snapshot(self.request) or self.checkout.path
        return {CHECKOUT_VARIABLE: mount_path(str(path), mounts)}


class NoSource:
    def change_since(self, validators: Validators) -> str:
        return ""

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        return Fetched(work, None)

    def require_unchanged(self) -> None:
        """There is nothing that could change."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        return {}
