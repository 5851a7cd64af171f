"""Gets the tarball onto this node, unpacks it, and plans its install."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.cache.checksum import hash_range
from fatsqsh.guest.download import require_sha256
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.plan import Plan, make_plan
from fatsqsh.guest.unpack import unpack
from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request
from fatsqsh.sources.upstream import local_validators
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure


class Tarball(NamedTuple):
    tree: Path
    plan: Plan
    sha256: str


def fetch_tarball(request: Request, work: Path, validators: dict[str, Any]) -> Tarball:
    """Adds the tarball's validators to `validators` as soon as they are known."""
    settings, tree = request.settings, work / "tree"
    if isinstance(request.tarball, LocalFile):
        archive, validators["tarball"] = (
            Path(request.tarball.path),
            local_validators(request.tarball),
        )
        sha256 = _hash_local(archive)
    else:
        from fatsqsh.sources.http import Download

        archive, download = work / "tarball", Download(request.tarball, settings.network_timeout)
        with report.step("download"):
            download.to(archive)
        sha256, validators["tarball"] = download.digest.hexdigest(), download.validators
    try:
        require_sha256(sha256, request.sha256)
        with report.step("unpack tarball"):
            unpack(
                archive, tree, settings.max_unpacked_size, settings.max_members, tasks.checkpoint
            )
            (work / "tarball").unlink(missing_ok=True)
            return Tarball(tree, make_plan(tree, request.recipe.install), sha256)
    except InstallError as error:
        raise Failure(error.cause, str(error)) from None


def _hash_local(path: Path) -> str:
    if not path.is_file():
        raise Failure(
            Cause.DOWNLOAD, f"the tarball {path} does not exist or is not a file; check --tarball"
        )
    with open(path, "rb") as file:
        return hash_range(file.fileno(), 0, os.fstat(file.fileno()).st_size).sha256
