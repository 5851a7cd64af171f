"""Notices a URL or a tag that has changed under its name.

Validators are what a build saw of its inputs: {"tarball": {location, etag, modified, size}, "base": digest}.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.model.references import LocalFile, RegistryImage
from fatsqsh.model.request import Request
from fatsqsh.support import tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import HOUR

T = TypeVar("T")

PROBE_SECONDS = 5


def change_since(request: Request, cache: Cache, validators: dict[str, Any]) -> str:
    """What has changed, in words. Nothing if there is no validator or no answer."""
    if (
        (then := validators.get("tarball"))
        and not request.sha256
        and _differs(then, _tarball_now(request))
    ):
        return "the tarball has changed"
    if (digest := validators.get("base")) and _digest_now(request, cache) not in (None, digest):
        return f"the tag {request.base} has moved"
    return ""


def local_validators(file: LocalFile) -> dict[str, Any]:
    """These matter only with --tarball-id. Otherwise a changed file has a new key."""
    return (
        {"location": file.path, "size": file.state[0], "modified": file.state[1]}
        if file.state
        else {}
    )


def _differs(then: dict[str, Any], now: dict[str, Any]) -> bool:
    # One --tarball-id may stand for mirrors, whose ETags and dates say nothing about each other.
    names = ["size"]
    if then.get("location") == now.get("location"):
        names.append("etag" if "etag" in then and "etag" in now else "modified")
    return any(then[name] != now[name] for name in names if name in then and name in now)


def _tarball_now(request: Request) -> dict[str, Any]:
    tarball = request.tarball
    if isinstance(tarball, LocalFile):
        return local_validators(tarball)
    from fatsqsh.sources.http import probe

    return _briefly(lambda: probe(tarball, PROBE_SECONDS)) or {}


def _digest_now(request: Request, cache: Cache) -> str | None:
    base = request.base
    if not isinstance(base, RegistryImage) or base.pinned:
        return None
    imports = Imports(cache, base, request.arch)
    digest, checked = cache.with_timeout(imports.last_digest)
    if digest and abs(time.time() - checked) < HOUR:
        return digest
    from fatsqsh.sources.registry import Registry

    if current := _briefly(lambda: Registry(base, request.arch, PROBE_SECONDS).digest()):
        cache.with_timeout(lambda: imports.note_digest(current))
    return current


def _briefly(ask: Callable[[], T]) -> T | None:
    try:
        return tasks.within(PROBE_SECONDS, Failure(Cause.TIMEOUT, "no answer"), ask)
    except Failure:
        return None
