"""Gives a job that fell back the variables that it would have started with on a hit.

Its shell started before the install, which may have changed /etc/environment or the profile.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from pathlib import Path
from shlex import quote
from typing import Mapping

from fatsqsh.guest.common import HOME_IN_IMAGE
from fatsqsh.guest.startup import start_command

# One task installs, and all of the container's tasks read this.
_CHANGES = Path(HOME_IN_IMAGE, "variables.json")
_OF_THE_SHELL = {"_", "SHLVL", "PWD", "OLDPWD"}
# The last line is the answer. A profile may print anything before it.
_PRINT = "exec python3 -I -S -c 'import json, os; print(); print(json.dumps(dict(os.environ)))'"
# Each lists variables for which the job's value wins over the image's.
_OWN_VARIABLES = (
    "FATSQSH_OWN_VARIABLES",
    "PYXIS_CONTAINER_ENV",
    "SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_env",
    "_SLURM_SPANK_OPTION_pyxis_container_env",
)


def starting_variables(login_shell: bool) -> dict[str, str]:
    """What a job would start with now. Empty if the start-up fails."""
    done = subprocess.run(
        start_command(_PRINT, login_shell),
        env={"HOME": os.environ.get("HOME", "")},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        return {}


def note_changes(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    changes = {}
    if before and after:
        for name in sorted({*before, *after} - _OF_THE_SHELL):
            if before.get(name) != after.get(name) and re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
                changes[name] = (before.get(name), after.get(name))
    _CHANGES.unlink(missing_ok=True)
    if changes:
        _CHANGES.write_text(json.dumps(changes))


def shell_changes() -> str:
    """Shell text that makes the noted changes to this task's variables."""
    if not _CHANGES.exists():
        return ""
    own = ",".join(os.environ.get(name, "") for name in _OWN_VARIABLES).split(",")
    lines = []
    for name, (before, after) in json.loads(_CHANGES.read_text()).items():
        if name in own:
            continue
        if after is None:
            lines.append(f"unset {name}\n")
        else:
            lines.append(f"export {name}={quote(_new_value(name, before, after))}\n")
    return "".join(lines)


def _new_value(name: str, before: str | None, after: str) -> str:
    """What the job itself has added to a search path stays in it."""
    current = os.environ.get(name)
    if not name.endswith("PATH") or not current or before is None:
        return after
    if f":{after}:" in f":{current}:" and f":{after}:" not in f":{before}:":
        return current  # the script has been sourced before
    if f":{before}:" in f":{current}:":
        return f":{current}:".replace(f":{before}:", f":{after}:", 1)[1:-1]
    known = before.split(":") + current.split(":")
    added = [entry for entry in after.split(":") if entry not in known]
    return ":".join([*added, current])
