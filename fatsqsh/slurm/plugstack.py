"""Reads how the site has set up pyxis, from this node's plugstack.conf."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.support import context

_MOUNTING = {f"use_squashfuse={value}" for value in ("1", "true", "yes", "y")}
_DEEPEST_INCLUDE = 8  # so that files which include each other end


class Plugin(NamedTuple):
    """A line of plugstack.conf, such as `required /usr/lib/spank_pyxis.so use_squashfuse=1`."""

    file: Path
    library: str
    options: list[str]

    @property
    def mounts(self) -> bool:
        return bool(_MOUNTING.intersection(self.options))

    @property
    def has_importer(self) -> bool:
        return any(option.startswith("importer=") for option in self.options)


def usual_file() -> Path:
    """Where plugstack.conf is unless slurm.conf moves it. Only the controller could tell that."""
    slurm_conf = context.environ().get("SLURM_CONF") or "/etc/slurm/slurm.conf"
    return Path(slurm_conf).parent / "plugstack.conf"


def find_pyxis(file: Path) -> Plugin | None:
    for plugin in _plugins(file):
        if "pyxis" in os.path.basename(plugin.library):
            return plugin
    return None


def _plugins(file: Path, depth: int = 0) -> Iterator[Plugin]:
    with suppress(OSError):
        for line in file.read_text(errors="replace").splitlines():
            setting, _, _ = line.partition("#")
            match setting.split():
                case ["include", pattern, *_] if depth < _DEEPEST_INCLUDE:
                    for included in sorted(glob.glob(str(file.parent / pattern))):
                        yield from _plugins(Path(included), depth + 1)
                case [_, library, *options]:
                    yield Plugin(file, library, options)
