"""A fallback: the job's own node builds the request, into a private cache on its own disk.

It is an ordinary build, so the job gets what a hit would have given it. Nothing else reads the
private cache, so it may hold secrets. Whatever can still be read of the shared cache is reused.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from fatsqsh.bake.ensure import FreshnessCheck, find_or_build
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import lower_slots
from fatsqsh.cache.layout import Area
from fatsqsh.cache.marks import lease_to_this_job
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import Method, Request
from fatsqsh.core.units import DAY
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.sources.scan import scan_checkout

_SECONDS_FOR_SHARED_CACHE = 2  # it may be what failed, and the job's GPUs are waiting
_LONGEST_BUILD = 365 * DAY  # --build-timeout may be what failed, so the job's own limit decides


def build_on_node(request: Request, directory: Path, layered: bool = True) -> list[Path]:
    """The images to stack, the lowest first. They last as long as the private `directory` does."""
    shared_cache_dir = _answering_cache(request)
    if shared_cache_dir:
        _raise_remembered_failure(request)
    (directory / "cache").mkdir(0o700)
    settings = request.settings._replace(
        cache_dir=str(directory / "cache"),
        work_dir=str(directory),
        is_private=True,
        shared_cache_dir=shared_cache_dir,
        layered=layered,
        method=Method.PLAIN if request.settings.method is Method.PLAIN else Method.AUTO,
        build_timeout=_LONGEST_BUILD,
    )
    request = _with_readable_checkout(request._replace(settings=settings))
    cache = Cache.of(settings)
    report.note("building on this node, for this job alone")
    try:
        _, entry = find_or_build(request, cache)
    except Failure as failure:
        failure.log = ""  # it goes with the private cache
        raise
    for name in lower_slots(entry):
        lease_to_this_job(cache, name)
    return [*entry.below, entry.path]


def _answering_cache(request: Request) -> str | None:
    """The request's cache directory, unless it is missing, closed to us, or hangs."""
    seconds = min(request.settings.cache_timeout, _SECONDS_FOR_SHARED_CACHE)
    cache = Cache(request.settings.cache_dir, seconds)
    with suppress(Failure, OSError):
        cache.with_timeout(lambda: cache.names_in(Area.LAYERS))
        return request.settings.cache_dir
    return None


def _raise_remembered_failure(request: Request) -> None:
    try:
        FreshnessCheck(request, Cache.of(request.settings)).raise_remembered_failure()
    except Failure as failure:
        if failure.is_of_the_recipe or failure.cause is Cause.NOT_LIVE:
            raise


def _with_readable_checkout(request: Request) -> Request:
    """Without a snapshot, the build reads the checkout's files, and so needs a list of them."""
    checkout = request.checkout
    if checkout is None or keep_snapshot(request):
        return request
    if checkout.files is not None and not checkout.is_live:
        return request
    if request.dockerfile:  # its list of files was too long to come with the job
        problem = f"no snapshot is left of the context {checkout.path}"
        raise Failure(Cause.MISSING, f"{problem}; submit the job again")
    # A live checkout may have been edited since the call, and the job is meant to see that.
    now = scan_checkout(checkout.path, request.settings, checkout.is_live)
    if now.content != checkout.content and not checkout.is_live:
        problem = f"{checkout} has changed since the job was made, and no snapshot of it is left"
        raise Failure(Cause.CHANGED, f"{problem}; submit the job again")
    return request._replace(checkout=checkout._replace(files=now.files, sizes=now.sizes))
