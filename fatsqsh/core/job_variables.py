"""Completes an image: bakes its key, and the variables that every job needs in /etc/environment.

Enroot reads that file however the image is started, also by a plain pyxis line that runs nothing of
ours. What the base or the recipe has set there stays.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from fatsqsh.core.constants import LOGIN_HOME, MARKER

_ENVIRONMENT = Path("/etc/environment")

# Enroot's NVIDIA hook mounts the driver only if NVIDIA_VISIBLE_DEVICES is set, and fails on a node
# that has none. So the value is "all" only in a step with GPUs. Slurm narrows that down by task.
#
# Enroot puts the step's value in place of each ${NAME}, drops every line that is then no
# assignment, and takes the last value. So a line that begins with ${NAME} counts only if NAME is
# empty. The `if` keeps those lines from a shell that sources the file.
_VISIBLE_DEVICES = """\
if false; then
NVIDIA_VISIBLE_DEVICES=all
${CUDA_VISIBLE_DEVICES}NVIDIA_VISIBLE_DEVICES=
${SLURM_GPUS_ON_NODE}${SLURM_STEP_GPUS}${SLURM_JOB_GPUS}NVIDIA_VISIBLE_DEVICES=
fi"""

# Enroot starts a login shell, which would read the ~/.profile of a mounted home, and might so put
# the host's conda first on PATH. With this line, a job of ours logs in with the build's HOME.
_LOGIN_HOME = f"""\
if false; then
${{{LOGIN_HOME}}}
fi"""

_DEFAULTS = {
    "HOME": _LOGIN_HOME,
    # A mounted home brings the packages in ~/.local, which Python would put before the image's.
    "PYTHONNOUSERSITE": "PYTHONNOUSERSITE=1",
    # By default the hook mounts nvidia-smi, but not CUDA.
    "NVIDIA_DRIVER_CAPABILITIES": "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
    "NVIDIA_VISIBLE_DEVICES": _VISIBLE_DEVICES,
}

# Slurm may set CUDA_VISIBLE_DEVICES for any vendor's GPUs, and the hook fails on a node without
# NVIDIA's tool. The last place where the hook looks for that tool is this one, in the image.
_STAND_IN = Path("/usr/local/bin/nvidia-container-cli")
_STAND_IN_LINES = (
    "#!/bin/sh",
    "# Written by fatsqsh. Enroot's NVIDIA hook runs this on a node that lacks the real program.",
    "[ -e /dev/nvidiactl ] || exit 0",
    "echo 'fatsqsh: this node has NVIDIA GPUs, but no nvidia-container-cli; install it,' \\",
    "    'or set NVIDIA_VISIBLE_DEVICES=void to run without the driver' >&2",
    "exit 1",
)


def complete_image(key: str) -> list[str]:
    """Mark the image, and add the variables that it lacks, whose names are returned."""
    Path(MARKER).parent.mkdir(exist_ok=True)
    Path(MARKER).write_text(key + "\n")
    text = os.fsdecode(_ENVIRONMENT.read_bytes()) if _ENVIRONMENT.exists() else ""
    missing = [name for name in _DEFAULTS if not re.search(rf"^\s*{name}=", text, re.MULTILINE)]
    missing = [name for name in missing if _DEFAULTS[name] not in text]
    if not missing:
        return missing
    lines = [text.rstrip("\n"), *(_DEFAULTS[name] for name in missing)]
    _ENVIRONMENT.write_bytes(os.fsencode("\n".join(lines).lstrip("\n") + "\n"))
    if "NVIDIA_VISIBLE_DEVICES" in missing and not os.path.lexists(_STAND_IN):
        _STAND_IN.parent.mkdir(parents=True, exist_ok=True)
        _STAND_IN.write_text("\n".join(_STAND_IN_LINES) + "\n")
        _STAND_IN.chmod(0o755)
    return missing
