"""Whether pyxis mounts images or unpacks them for every step."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.ops.doctor.finding import Finding, State
from fatsqsh.slurm.control import configuration

_MOUNTING = {f"use_squashfuse={value}" for value in ("1", "true", "yes", "y")}
_DEEPEST_INCLUDE = 8  # so that files which include each other end


class _Plugin(NamedTuple):
    """A line of plugstack.conf, such as `required /usr/lib/spank_pyxis.so use_squashfuse=1`."""

    file: Path
    library: str
    options: list[str]


def examine() -> Finding:
    config = configuration()
    if not config:
        return Finding("pyxis", State.OK, "no Slurm controller answers here, so it was not checked")
    plugstack = _plugstack_file(config)
    for plugin in _plugins(plugstack):
        if "pyxis" in os.path.basename(plugin.library):
            return _examine_options(plugin)
    fix = "install pyxis, which `fatsqsh srun` needs"
    return Finding("pyxis", State.WARNING, f"it is not in {plugstack}", fix)


def _examine_options(pyxis: _Plugin) -> Finding:
    if _MOUNTING.intersection(pyxis.options):
        return Finding("pyxis", State.OK, "it mounts images")
    detail = "it unpacks the whole image for every step, on every node"
    fix = f"with pyxis 0.22 or later, add use_squashfuse=1 to its line in {pyxis.file}"
    return Finding("pyxis", State.WARNING, detail, fix)


def _plugstack_file(config: dict[str, str]) -> Path:
    directory = Path(config.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    name = config.get("PlugStackConfig", "(null)")
    if name == "(null)":
        return directory / "plugstack.conf"
    return directory / name


def _plugins(file: Path, depth: int = 0) -> Iterator[_Plugin]:
    with suppress(OSError):
        for line in file.read_text(errors="replace").splitlines():
            setting, _, _ = line.partition("#")
            match setting.split():
                case ["include", pattern, *_] if depth < _DEEPEST_INCLUDE:
                    for included in sorted(glob.glob(str(file.parent / pattern))):
                        yield from _plugins(Path(included), depth + 1)
                case [_, library, *options]:
                    yield _Plugin(file, library, options)
