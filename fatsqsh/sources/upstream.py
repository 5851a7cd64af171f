"""Notices a URL or a tag that has changed under its name."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import TarballValidators, Validators
from fatsqsh.model.references import LocalFile, RegistryImage
from fatsqsh.model.request import Request
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import HOUR

T = TypeVar("T")

PROBE_SECONDS = 5


def change_since(request: Request, cache: Cache, validators: Validators | None) -> str:
    """What has changed, in words. Nothing if there is no validator or no answer."""
    if not validators:
        return ""
    then = validators.tarball
    if then and not request.sha256 and _differs(then, _tarball_now(request)):
        return "the tarball has changed"
    if validators.base and _digest_now(request, cache) not in (None, validators.base):
        return f"the tag {request.base} has moved"
    return ""


def local_validators(file: LocalFile) -> TarballValidators:
    """These matter only with --tarball-id. Otherwise a changed file has a new key."""
    if not file.state:
        return TarballValidators()
    return TarballValidators(location=file.path, size=file.state[0], modified=file.state[1])


def _differs(then: TarballValidators, now: TarballValidators) -> bool:
    if _known_to_differ(then.size, now.size):
        return True
    # One --tarball-id may stand for mirrors, whose ETags and dates say nothing about each other.
    if then.location != now.location:
        return False
    if then.etag and now.etag:
        return then.etag != now.etag
    return _known_to_differ(then.modified, now.modified)


def _known_to_differ(then: object, now: object) -> bool:
    return then is not None and now is not None and then != now


def _tarball_now(request: Request) -> TarballValidators:
    tarball = request.tarball
    if isinstance(tarball, LocalFile):
        return local_validators(tarball)
    from fatsqsh.sources.http import probe

    return _briefly(lambda: probe(tarball, PROBE_SECONDS)) or TarballValidators()


def _digest_now(request: Request, cache: Cache) -> str | None:
    base = request.base
    if not isinstance(base, RegistryImage) or base.pinned:
        return None
    imports = Imports(cache, base, request.arch)
    digest, checked = imports.last_digest()
    if digest and abs(time.time() - checked) < HOUR:
        return digest
    from fatsqsh.sources.registry import Registry

    if current := _briefly(lambda: Registry(base, request.arch, PROBE_SECONDS).digest()):
        imports.note_digest(current)
    return current


def _briefly(ask: Callable[[], T]) -> T | None:
    try:
        return tasks.within(PROBE_SECONDS, Failure(Cause.TIMEOUT, "no answer"), ask)
    except Failure:
        return None
