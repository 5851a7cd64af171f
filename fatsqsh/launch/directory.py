"""Where the command of `run` and `srun` starts.

pyxis starts it in the image's own directory, and mounts none of the caller's. That stays so for a
tarball. With a checkout it starts in source-dir, and with no source in the caller's directory,
so that `python3 train.py` finds its file either way.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Mount
from fatsqsh.support import report

# A mount at one of these would hide what the container needs.
_OF_THE_IMAGE = re.compile(r"/(opt|var|tmp|run)?|/(usr|etc|s?bin|lib\w*|proc|sys|dev)(/.*)?")
# pyxis splits a mount at commas and colons, and has a shell read it.
_UNMOUNTABLE = re.compile(r'[,:$`"\\\n]')


class Start(NamedTuple):
    directory: str | None = None  # None for the image's own
    mounts: Sequence[Mount] = ()

    def command(self, words: Sequence[str]) -> list[str]:
        """It follows the install, before which a fallback has no source-dir."""
        if self.directory is None:
            return list(words)
        return ["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "fatsqsh", self.directory, *words]


def start_of(request: Request, callers_directory: str = ".") -> Start:
    if request.tarball:
        return Start()
    if request.checkout:
        return Start(request.recipe.install.source_dir)
    try:
        directory = os.path.realpath(callers_directory, strict=True)
    except OSError:
        return Start()
    if _OF_THE_IMAGE.fullmatch(directory) or _UNMOUNTABLE.search(directory):
        report.note(f"{directory} cannot be mounted, so the command starts where the image says")
        return Start()
    return Start(directory, [Mount(directory, directory, writable=True)])
