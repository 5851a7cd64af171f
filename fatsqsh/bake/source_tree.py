"""Gets and unpacks the tarball, or a checkout's snapshot, and plans its install."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import context, report, tasks
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import Request
from fatsqsh.plan.plan import Plan
from fatsqsh.sources.archives import unpack
from fatsqsh.sources.inputs import source_to_install
from fatsqsh.sources.source import Fetched


class SourceTree(NamedTuple):
    tree: Path
    plan: Plan
    sha256: str | None  # None for a checkout, or no source


def get_source_tree(
    request: Request, work: Path, on_fetched: Callable[[Fetched], None]
) -> SourceTree:
    try:
        fetched = source_to_install(request).fetch(work)
        on_fetched(fetched)
        return _open(request, fetched, work)
    except InstallError as error:
        raise Failure(error.cause, str(error)) from None


def _open(request: Request, fetched: Fetched, work: Path) -> SourceTree:
    """Nothing is unpacked unless the checksum matches."""
    tree = work / "tree"
    if request.source is None:
        tree.mkdir()
        return SourceTree(tree, _plan(request, tree), None)
    step = "unpack checkout"
    sha256 = None
    if request.tarball:
        step = "unpack tarball"
        sha256 = str(fetched.content_id)
        require_sha256(sha256, request.sha256)
    with report.step(step):
        limits = (request.settings.max_unpacked_size, request.settings.max_members)
        unpack(fetched.path, tree, *limits, is_exact=request.dockerfile is not None)
        if request.checkout:
            date_checkout(tree)
        if fetched.path.parent == work:  # a temporary copy that is no longer needed
            tasks.Task(fetched.path.unlink)
        return SourceTree(tree, _plan(request, tree), sha256)


def _plan(request: Request, tree: Path) -> Plan:
    if request.dockerfile and not request.dockerfile.context_is_source:
        nothing = tree.with_name("no-source")
        nothing.mkdir()
        return Plan(nothing, request.recipe.install, context.environ(), places_source=False)
    origin = request.checkout.origin if request.checkout else None
    return Plan(tree, request.recipe.install, context.environ(), origin)


def require_sha256(found: str, expected: str | None) -> None:
    if expected and found != expected:
        message = f"the tarball's sha256 is {found}, not {expected}; check the URL and --sha256"
        raise Failure(Cause.CHECKSUM, message)


def date_checkout(tree: Path) -> None:
    """Give every file the present time, as a fresh clone has.

    make and ninja may keep their products on a mount, and rebuild only for a source that is newer.
    All files get one time, so that no file of the checkout looks out of date beside another.
    """
    now = int(time.time())  # an image keeps only whole seconds
    for directory, subdirectories, files in os.walk(tree):
        for name in (*subdirectories, *files):
            os.utime(f"{directory}/{name}", (now, now), follow_symlinks=False)
