"""The entry point in a job's container. It installs, once for all tasks, unless that is baked."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from shlex import quote

from fatsqsh.guest.common import HOME_IN_IMAGE, WRITABLE_FLAGS, is_hidden
from fatsqsh.guest.errors import InstallError
from fatsqsh.guest.hidden_source import show_source
from fatsqsh.guest.in_job.download import header_secrets
from fatsqsh.guest.in_job.fallback import Fallback
from fatsqsh.guest.in_job.job_variables import note_changes, shell_changes, starting_variables
from fatsqsh.guest.in_job.overlays import make_directories_removable
from fatsqsh.guest.once import once
from fatsqsh.guest.output import mask_all_output, secrets_of
from fatsqsh.guest.request import JobRequest
from fatsqsh.guest.variables import passed_variables

_TO_SHELL = 3  # the install script evaluates what is written to this descriptor


def main(request: JobRequest, archive: bytes, is_baked: bool) -> None:
    os.set_inheritable(_TO_SHELL, False)
    try:
        if not is_baked:
            # The record lies in the root that it describes, which may outlive this container.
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
    # `fatsqsh run` and `srun` mount the host's files under other names, and say so here.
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
        # The image's own values are left to the image, since a step may change them.
        if name in given or value != before.get(name):
            variables[name] = value
    make_directories_removable()
    Fallback(request, archive, variables).install()
    note_changes(before, starting_variables(request.login_shell))
