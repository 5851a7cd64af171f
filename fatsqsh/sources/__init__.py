"""Where bases and sources come from. Only this module asks which kind a reference is."""

from __future__ import annotations

from fatsqsh.model.manifest import Validators
from fatsqsh.model.references import RegistryImage, Url
from fatsqsh.model.request import Request
from fatsqsh.sources.checkout import CheckoutSource, NoSource
from fatsqsh.sources.local import LocalBase, LocalTarball
from fatsqsh.sources.registry_base import RegistryBase
from fatsqsh.sources.source import Source
from fatsqsh.sources.url import UrlTarball


def base_source(request: Request) -> Source:
    if isinstance(request.base, RegistryImage):
        return RegistryBase(request.base, request)
    return LocalBase(request.base)


def tarball_source(request: Request) -> Source:
    """A checkout too reaches a build as an archive."""
    if request.checkout:
        return CheckoutSource(request.checkout, request)
    if request.tarball is None:
        return NoSource()
    if isinstance(request.tarball, Url):
        return UrlTarball(request.tarball, request)
    return LocalTarball(request.tarball, request)


def change_since(request: Request, validators: Validators | None) -> str:
    """Which of a request's sources has changed since a build saw `validators`, in words."""
    if validators is None:
        return ""
    change = tarball_source(request).change_since(validators)
    return change or base_source(request).change_since(validators)
