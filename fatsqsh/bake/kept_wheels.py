"""Keeps the wheels that pip has compiled from source, so that a later layer need not compile them.

They are pip's own cache of wheels, which it keys by each source's URL and hash. That is packed like
a layer, under a key that stands for the variables and the layers that they were compiled on.
"""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.utils import parse_wheel_filename

from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.files import read_json
from fatsqsh.cache.layers import Layers
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.publish import publish, staging
from fatsqsh.guest.builder.resolving import PIP_CACHE
from fatsqsh.guest.resolved import Resolved
from fatsqsh.model.manifest import Stamp
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.protocol import Mount
from fatsqsh.squashfs.options import LIKE_ENROOT
from fatsqsh.support import report
from fatsqsh.support.errors import Failure

_FAMILY = "00000000"
_CACHES_OF_DOWNLOADS = ("http", "http-v2")


class KeptWheels:
    def __init__(self, runner: StepRunner, cache: Cache, key: str) -> None:
        self._runner = runner
        self._cache = cache
        self._key = key
        directory = Path(tempfile.mkdtemp(prefix="pip-cache-", dir=runner.work))
        for name in _CACHES_OF_DOWNLOADS:
            (directory / name).touch()  # pip cannot store downloads under a file, and goes on
        self.mount = Mount(str(directory), PIP_CACHE, writable=True)
        self._directory = directory / "wheels"
        self._restore()
        self._restored = self._wheels()

    def save(self, claim: Claim, resolved: Sequence[Resolved]) -> None:
        """Keep the wheels of these packages, if any of them is new."""
        names = {package.name for package in resolved}
        for wheel in self._wheels():
            if wheel.exists() and not _is_worth_keeping(wheel, names):
                shutil.rmtree(wheel.parent)
        if self._wheels() <= self._restored:
            return
        try:
            self._runner.leaks.require_clean(self._directory)
            with staging(claim) as staged:
                mksquashfs.pack(self._directory, staged.path, LIKE_ENROOT)
                slot = self._cache.new_layer(self._key, _FAMILY)
                staged.seal(slot, Stamp())
                publish(staged, slot)
        except (Failure, OSError) as error:  # the image does not depend on them
            report.note(f"not keeping the wheels that were compiled: {error}")

    def _restore(self) -> None:
        refresh = self._runner.request.settings.refresh
        entry = Layers(self._cache, self._key, math.inf, refresh).newest(lambda entry: True)
        if entry is None:
            return
        try:
            mksquashfs.unpack(entry.path, self._directory)
        except Failure:
            with suppress(FileNotFoundError):
                shutil.rmtree(self._directory)

    def _wheels(self) -> set[Path]:
        return set(self._directory.rglob("*.whl"))


def _is_worth_keeping(wheel: Path, names: set[str]) -> bool:
    """A local file may change under its name, and a URL's query may hold a token."""
    url = str(read_json(wheel.with_name("origin.json")).get("url", "file:"))
    if url.startswith("file:") or "?" in url:
        return False
    try:
        return parse_wheel_filename(wheel.name)[0] in names
    except ValueError:
        return False
