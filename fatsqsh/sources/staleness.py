"""Picks the class for a request's base and source, and says why a cached image is stale.

An image is stale if an input has changed, or if a correction to the install rules since its
release affects it. It keeps its key either way. Unaffected images of older releases stay hits.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry, peek
from fatsqsh.core import tasks
from fatsqsh.core.manifest import UrlVersion, Validators
from fatsqsh.core.references import RegistryImage, Url
from fatsqsh.core.request import INSTALL_RULES, Request
from fatsqsh.portable.errors import InstallError
from fatsqsh.sources.changes import urls_change
from fatsqsh.sources.checkout import CheckoutSource, NoSource
from fatsqsh.sources.files import LocalBase, LocalTarball, UrlTarball
from fatsqsh.sources.registry_base import RegistryBase
from fatsqsh.sources.source import Source

_URL_OR_WHEEL = re.compile(r"(-e\s|--editable\s|[^-]).*(://|\.whl\b)")


def base_source(request: Request) -> Source:
    if isinstance(request.base, RegistryImage):
        return RegistryBase(request.base, request)
    return LocalBase(request.base)


def tarball_source(request: Request) -> Source:
    """The source to install. A checkout counts too, since a build gets it as an archive."""
    if request.checkout:
        return CheckoutSource(request.checkout, request)
    if request.tarball is None:
        return NoSource()
    if isinstance(request.tarball, Url):
        return UrlTarball(request.tarball, request)
    return LocalTarball(request.tarball, request)


def why_stale(request: Request, entry: Entry) -> str:
    """Why `entry` differs from what a build would give now, or "" if no reason is known."""
    if entry.id == request.stale_build:
        return "an input has changed"
    return correction_since(request, entry) or change_since(request, entry.stamp.built.validators)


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
        changes = [tarball_source(request).change_since(validators)]
        changes += [base.result(), urls.result()]
    return next(filter(None, changes), "")


def _requirements_change(request: Request, built: Sequence[UrlVersion] | None) -> str:
    if not built:
        return ""
    if request.settings.offline:
        return urls_change(request, built, now={})
    from fatsqsh.sources.remote_versions import versions_now

    return urls_change(request, built, versions_now(request, built))


def correction_since(request: Request, entry: Entry) -> str:
    """Describe a correction to the install rules that affects `entry`, or return ""."""
    if (entry.stamp.built.rules or 0) >= INSTALL_RULES or entry.stamp.built.validators is None:
        return ""
    cache = Cache.of(request.settings)
    if _installs_another_project(request, entry):
        return "fatsqsh has corrected how it installs this project"
    if _names_a_url(request) or cache.with_timeout(lambda: _a_layer_had_a_url(cache, entry)):
        return "fatsqsh has corrected how it installs from URLs and wheel files"
    return ""


def _installs_another_project(request: Request, entry: Entry) -> bool:
    install = request.recipe.install
    projects = [step.project for step in install.steps if step.project]
    if projects and entry.stamp.built.replaced:  # the base's copy may have shadowed a project
        return True
    if request.checkout is None:
        return False
    from fatsqsh.portable.defaults import with_defaults
    from fatsqsh.portable.projects import can_be_editable

    tree = Path(request.checkout.path)
    with suppress(InstallError, OSError):
        if with_defaults(tree, install, is_checkout=True) == install:
            return not all(can_be_editable(tree / project, ()) for project in projects)
    return True


def _names_a_url(request: Request) -> bool:
    install = request.recipe.install
    return any(map(_URL_OR_WHEEL.match, install.package_lines))


def _a_layer_had_a_url(cache: Cache, entry: Entry) -> bool:
    """Finds URLs in the source's requirements files, through the inputs in layers' stamps."""
    from fatsqsh.cache.catalog import manifest_of

    for layer in manifest_of(cache, entry.stamp.name or "").layers:
        found = peek(cache.layer(Path(layer.name).name))
        if found and any(map(_URL_OR_WHEEL.match, found.stamp.layer.inputs or ())):
            return True
    return False
