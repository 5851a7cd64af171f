"""Whether pyxis mounts images or unpacks them for every step."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fatsqsh.ops.doctor.finding import Finding
from fatsqsh.slurm.control import configuration


def examine() -> Finding:
    if not (config := configuration()):
        return Finding("pyxis", "ok", "no Slurm controller answers here, so it was not checked")
    directory = Path(config.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    name = config.get("PlugStackConfig", "(null)").replace("(null)", "plugstack.conf")
    for file, words in _lines(directory / name):
        if "pyxis" in os.path.basename(words[1]):
            if {f"use_squashfuse={value}" for value in ("1", "true", "yes", "y")} & set(words):
                return Finding("pyxis", "ok", "it mounts images")
            fix = f"with pyxis 0.22 or later, add use_squashfuse=1 to its line in {file}"
            return Finding(
                "pyxis", "warning", "it unpacks the whole image for every step, on every node", fix
            )
    return Finding(
        "pyxis",
        "warning",
        f"it is not in {directory / name}",
        "install pyxis, which `fatsqsh srun` needs",
    )


def _lines(file: Path, depth: int = 0) -> Iterator[tuple[Path, list[str]]]:
    with suppress(OSError):
        for line in file.read_text(errors="replace").splitlines():
            words = line.partition("#")[0].split()
            if len(words) > 1 and words[0] == "include" and depth < 8:
                for included in sorted(glob.glob(str(file.parent / words[1]))):
                    yield from _lines(Path(included), depth + 1)
            elif len(words) > 1:
                yield file, words
