"""Unpacks the tarball, or a checkout's snapshot, and plans its install."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.download import require_sha256
from fatsqsh.guest.errors import InstallError
from fatsqsh.guest.plan import Plan
from fatsqsh.guest.unpack import unpack
from fatsqsh.model.request import Request
from fatsqsh.sources.source import Fetched
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure


class Tarball(NamedTuple):
    tree: Path
    plan: Plan
    sha256: str | None  # None for a checkout, or no source


def open_tarball(request: Request, fetched: Fetched, work: Path) -> Tarball:
    settings = request.settings
    tree = work / "tree"
    sha256 = None
    try:
        if request.source is None:
            tree.mkdir()
            return Tarball(tree, Plan(tree, request.recipe.install, context.environ()), None)
        step = "unpack checkout"
        if request.tarball:
            step = "unpack tarball"
            sha256 = str(fetched.content_id)
            require_sha256(sha256, request.sha256)
        with report.step(step):
            limits = (settings.max_unpacked_size, settings.max_members)
            unpack(fetched.path, tree, *limits, tasks.checkpoint)
            if fetched.path.parent == work:  # a download, which has served its purpose
                fetched.path.unlink()
            return Tarball(tree, Plan(tree, request.recipe.install, context.environ()), sha256)
    except InstallError as error:
        raise Failure(error.cause, str(error)) from None
