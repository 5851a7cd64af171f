"""Reads how the site has set up pyxis and MPI, from this node's Slurm configuration."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import context
from fatsqsh.slurm import control
from fatsqsh.slurm.control import value_in

_SQUASHFUSE_OPTIONS = {f"use_squashfuse={value}" for value in ("1", "true", "yes", "y")}
_MAX_INCLUDE_DEPTH = 8  # stops a cycle of includes


class Plugin(NamedTuple):
    """A line of plugstack.conf, such as `required /usr/lib/spank_pyxis.so use_squashfuse=1`."""

    file: Path
    library: str
    options: list[str]

    @property
    def mounts(self) -> bool:
        return bool(_SQUASHFUSE_OPTIONS.intersection(self.options))

    @property
    def importer(self) -> str:
        """The program that imports registry images in place of Enroot, if any."""
        return value_in(self.options, "importer") or ""


def slurm_conf() -> Path:
    return Path(context.environ().get("SLURM_CONF") or "/etc/slurm/slurm.conf")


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
                case ["include", pattern, *_] if depth < _MAX_INCLUDE_DEPTH:
                    for included in sorted(glob.glob(str(file.parent / pattern))):
                        yield from _plugins(Path(included), depth + 1)
                case [_, library, *options]:
                    yield Plugin(file, library, options)


def uses_pmix(srun_options: Sequence[str]) -> bool:
    asked = value_in(srun_options, "--mpi") or context.environ().get("SLURM_MPI_TYPE")
    return (asked or site_setting("MpiDefault")).startswith("pmix")


def site_setting(name: str) -> str:
    """A setting from this node's slurm.conf, or from the controller if the file cannot tell."""
    try:
        text = slurm_conf().read_text(errors="replace")
    except OSError:
        text = None
    if text and (found := re.search(rf"(?im)^\s*{name}\s*=\s*([^\s#]+)", text)):
        return found[1]
    if text is not None and not re.search(r"(?im)^\s*include\s", text):
        return ""
    return control.configuration().get(name, "")
