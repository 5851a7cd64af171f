"""The entry point in a job's container. If the image is not baked, installs once for all tasks.

The job's shell started before the install, which may change /etc/environment or the profile. So
this module also gives the job the variables that it would have started with on a cache hit.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from shlex import quote
from typing import Mapping

from fatsqsh.guest.fallback import Fallback
from fatsqsh.guest.hidden_source import show_source
from fatsqsh.guest.mounts import make_directories_removable
from fatsqsh.guest.once import once
from fatsqsh.guest.programs import mask_all_output, secrets_of
from fatsqsh.portable.constants import HOME_IN_IMAGE, WRITABLE_FLAGS, is_hidden
from fatsqsh.portable.errors import InstallError
from fatsqsh.portable.exchange import JobRequest
from fatsqsh.portable.variables import header_secrets, passed_variables, start_command

_TO_SHELL = 3  # the install script evaluates what is written to this descriptor

# The task that installs writes this file, and every task of the container reads it.
_VARIABLE_CHANGES = Path(HOME_IN_IMAGE, "variables.json")
_SHELL_VARIABLES = {"_", "SHLVL", "PWD", "OLDPWD"}
# Prints the environment as the last line, since a profile may print anything before it.
_PRINT_ENVIRONMENT = (
    "exec python3 -I -S -c 'import json, os; print(); print(json.dumps(dict(os.environ)))'"
)
# Each of these lists variables for which the job's value overrides the image's.
_OVERRIDE_LISTS = (
    "FATSQSH_OWN_VARIABLES",
    "PYXIS_CONTAINER_ENV",
    "SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_env",
    "_SLURM_SPANK_OPTION_pyxis_container_env",
)


def main(request: JobRequest, archive: bytes, is_baked: bool) -> None:
    os.set_inheritable(_TO_SHELL, False)
    try:
        if not is_baked:
            # The record is kept in the root that it describes, which may outlive this container.
            os.makedirs(HOME_IN_IMAGE, exist_ok=True)
            once(Path(HOME_IN_IMAGE, "installed"), request.key, lambda: _install(request, archive))
        if is_hidden(request.install.source_dir):
            show_source(Path(request.install.source_dir), request.key)
        if not is_baked:
            os.write(_TO_SHELL, os.fsencode(shell_changes() + _return_to_directory()))
    except (InstallError, OSError) as error:
        if os.geteuid() and request.install.setup:
            sys.exit(f"fatsqsh: {error}; if that needed root, pass {WRITABLE_FLAGS}")
        sys.exit(f"fatsqsh: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _return_to_directory() -> str:
    """The install may have put another directory at the path of the shell's working directory."""
    path = os.environ.get("PWD", "")
    if not os.path.isdir(path) or os.path.samefile(path, "."):
        return ""
    if "OLDPWD" in os.environ:
        return f'cd "$PWD"; OLDPWD={quote(os.environ["OLDPWD"])}\n'
    return 'cd "$PWD"; unset OLDPWD\n'


def _install(request: JobRequest, archive: bytes) -> None:
    print("fatsqsh: this image is not baked; installing", flush=True)
    before = starting_variables(request.login_shell)
    # `fatsqsh run` and `srun` mount host files at other paths, and pass those in this variable.
    given = json.loads(os.environ.get("FATSQSH_INSTALLER_ENV") or "{}")
    os.environ.update(given)
    passed = passed_variables(os.environ, request.install.passed_names)
    secrets = secrets_of(request.install, passed)
    if request.has_tarball:
        for secret in header_secrets(os.environ):
            secrets.add(secret)
    mask_all_output(secrets)
    variables = {}
    for name, value in passed.items():
        # Do not pass on values that came from the image, since a step may change them.
        if name in given or value != before.get(name):
            variables[name] = value
    make_directories_removable()
    Fallback(request, archive, variables).install()
    note_changes(before, starting_variables(request.login_shell))


def starting_variables(login_shell: bool) -> dict[str, str]:
    """The environment that a job would start with now. Empty if the start-up fails."""
    done = subprocess.run(
        start_command(_PRINT_ENVIRONMENT, login_shell),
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
        for name in sorted({*before, *after} - _SHELL_VARIABLES):
            if before.get(name) != after.get(name) and re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
                changes[name] = (before.get(name), after.get(name))
    _VARIABLE_CHANGES.unlink(missing_ok=True)
    if changes:
        _VARIABLE_CHANGES.write_text(json.dumps(changes))


def shell_changes() -> str:
    """Shell text that makes the noted changes to this task's variables."""
    if not _VARIABLE_CHANGES.exists():
        return ""
    kept_names = ",".join(os.environ.get(name, "") for name in _OVERRIDE_LISTS).split(",")
    lines = []
    for name, (before, after) in json.loads(_VARIABLE_CHANGES.read_text()).items():
        if name in kept_names:
            continue
        if after is None:
            lines.append(f"unset {name}\n")
        else:
            lines.append(f"export {name}={quote(_new_value(name, before, after))}\n")
    return "".join(lines)


def _new_value(name: str, before: str | None, after: str) -> str:
    """The variable's value after the install, keeping what the job added to a search path."""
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
