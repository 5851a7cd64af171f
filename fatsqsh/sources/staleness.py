"""Picks the class for a request's base and source, and says why a cached image is stale."""

from __future__ import annotations

from collections.abc import Sequence

from fatsqsh.core import tasks
from fatsqsh.core.manifest import UrlVersion, Validators
from fatsqsh.core.references import RegistryImage, Url
from fatsqsh.core.request import Request
from fatsqsh.sources.changes import urls_change
from fatsqsh.sources.checkout import CheckoutSource, NoSource
from fatsqsh.sources.files import LocalBase, LocalTarball, UrlTarball
from fatsqsh.sources.registry_base import RegistryBase
from fatsqsh.sources.source import Source


def base_source(request: Request) -> Source:
    if isinstance(request.base, RegistryImage):
        return RegistryBase(request.base, request)
    return LocalBase(request.base)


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
    with (
        tasks.Task(lambda: base_source(request).change_since(validators)) as base,
        tasks.Task(lambda: _requirements_change(request, validators.urls)) as urls,
    ):
        changes = [source_to_install(request).change_since(validators)]
        changes += [base.result(), urls.result()]
    return next(filter(None, changes), "")


def _requirements_change(request: Request, built: Sequence[UrlVersion] | None) -> str:
    if not built:
        return ""
    if request.settings.offline:
        return urls_change(request, built, now={})
    from fatsqsh.sources.remote_versions import versions_now

    return urls_change(request, built, versions_now(request, built))
