"""Whether pyxis mounts images or unpacks them for every step."""

from __future__ import annotations

from pathlib import Path

from fatsqsh.ops.doctor.finding import Finding, State
from fatsqsh.slurm.control import configuration
from fatsqsh.slurm.plugstack import Plugin, find_pyxis


def examine() -> Finding:
    config = configuration()
    if not config:
        return Finding("pyxis", State.OK, "no Slurm controller answers here, so it was not checked")
    plugstack = _plugstack_file(config)
    if pyxis := find_pyxis(plugstack):
        return _examine_options(pyxis)
    fix = "install pyxis, which `fatsqsh srun` needs"
    return Finding("pyxis", State.WARNING, f"it is not in {plugstack}", fix)


def _examine_options(pyxis: Plugin) -> Finding:
    if pyxis.mounts:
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
