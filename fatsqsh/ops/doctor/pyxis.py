"""Whether pyxis mounts images or unpacks them for every step."""

from __future__ import annotations

from pathlib import Path

from fatsqsh.ops.doctor.finding import Finding, State
from fatsqsh.slurm.control import configuration
from fatsqsh.slurm.plugstack import Plugin, find_pyxis


def examine() -> tuple[Finding, bool]:
    """Also says whether the cluster has pyxis."""
    config = configuration()
    if not config:
        detail = "no Slurm controller answers here, so it was not checked"
        return Finding("pyxis", State.OK, detail), False
    plugstack = _plugstack_file(config)
    if pyxis := find_pyxis(plugstack):
        return _examine_options(pyxis), True
    fix = "install pyxis if jobs are to use --container-image; `fatsqsh srun` does without it"
    return Finding("pyxis", State.WARNING, f"it is not in {plugstack}", fix), False


def _examine_options(pyxis: Plugin) -> Finding:
    if pyxis.mounts:
        return Finding("pyxis", State.OK, "it mounts images")
    detail = "it unpacks the whole image for every step, on every node"
    setting = f"with pyxis 0.22 or later, add use_squashfuse=1 to its line in {pyxis.file}"
    fix = f"use `fatsqsh srun --launcher enroot`; or, {setting}"
    return Finding("pyxis", State.WARNING, detail, fix)


def _plugstack_file(config: dict[str, str]) -> Path:
    directory = Path(config.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    name = config.get("PlugStackConfig", "(null)")
    if name == "(null)":
        return directory / "plugstack.conf"
    return directory / name
