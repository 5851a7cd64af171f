"""What `run`, `srun` and a launcher's own `srun` line give a job's container, besides the image."""

from __future__ import annotations

import json

from fatsqsh.guest.source_variables import HEADER_VARIABLE
from fatsqsh.launch.parts import fits_one_variable, in_parts, joined
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer
from fatsqsh.runtime.protocol import Mount
from fatsqsh.runtime.script import job_script
from fatsqsh.sources.checkout import job_checkout
from fatsqsh.support.masking import mask, mask_urls

SCRIPT = "FATSQSH_SCRIPT"
_PARTS = "FATSQSH_SCRIPT_PARTS"  # the names of the variables that hold a long script
SQUASH_OPTIONS = "ENROOT_SQUASH_OPTIONS"  # meant for pyxis alone: see slurm/pyxis.py
_INSTALLER_ENV = "FATSQSH_INSTALLER_ENV"
_LOGIN = "FATSQSH_TARBALL_LOGIN"

# Shell text that installs and then becomes the command in "$@".
START = (
    f'eval "${{{SCRIPT}:?must hold the install script}}" || exit; '
    f'unset {SCRIPT} ${{{_PARTS}-}} {_PARTS} {_INSTALLER_ENV} {SQUASH_OPTIONS}; exec "$@"'
)


# As pyxis does by default, skip the image's entry point but keep its working directory.
TO_WORKING_DIRECTORY = """cd /
[ -r /etc/rc ] && while read -r line; do
    case $line in 'cd '* | 'mkdir -p '*) eval "${line%% || exit*}" 2>/dev/null ;; esac
done </etc/rc
unset OLDPWD"""


def job_inputs(request: Request, result: Answer) -> tuple[dict[str, str], list[Mount]]:
    """Variables and mounts. A hit gets no mounts: a path that a node lacks would fail it."""
    variables = result.variables()
    variables |= _script_variables(_script(request, result))
    if result.skip_install:
        return variables, []
    installer, mounts = _installer_inputs(request)
    variables[_INSTALLER_ENV] = json.dumps(installer)
    return variables, mounts


def printable_job_inputs(
    request: Request, result: Answer
) -> tuple[dict[str, str], list[Mount], list[str]]:
    """`job_inputs` without any secret, and the installer's variables that were left out."""
    variables = result.variables()
    # The script carries the recipe, and a URL in the recipe may have a password or a token.
    recipe = repr((request.recipe.install, request.recipe.job_env))
    if mask_urls(recipe) == recipe:
        variables |= _script_variables(_script(request, result))
    if result.skip_install:
        return variables, [], []

    installer, mounts = _installer_inputs(request)
    installer.pop(_LOGIN, None)
    left_out = []
    if installer.pop(HEADER_VARIABLE, None):
        left_out.append(HEADER_VARIABLE)
    for name, value in list(installer.items()):
        if name in request.recipe.install.passed_names or _may_hold_secret(value):
            left_out.append(name)
            del installer[name]
    variables[_INSTALLER_ENV] = json.dumps(installer)
    return variables, mounts, left_out


def _script(request: Request, result: Answer) -> str:
    if result.skip_install:
        return job_script(request, baked=True)
    return job_script(request, baked=False, checkout=job_checkout(request, is_mounted=True))


def _script_variables(script: str) -> dict[str, str]:
    """However long the script is, `eval "$FATSQSH_SCRIPT"` runs it."""
    if fits_one_variable(script):
        return {SCRIPT: script}
    parts = in_parts(SCRIPT, script)
    return {SCRIPT: f"eval {joined(parts)}", _PARTS: " ".join(parts), **parts}


def _may_hold_secret(value: str) -> bool:
    # A proxy may be written as user:password@host, which does not look like a URL.
    has_login = "@" in value.partition("/")[0]
    return has_login or mask(value) != value


def _installer_inputs(request: Request) -> tuple[dict[str, str], list[Mount]]:
    # Imported here, so that a hit does not wait for them.
    from fatsqsh.runtime.host_mounts import mount_variables
    from fatsqsh.sources import tarball_source

    variables, mounts = mount_variables(request.recipe.install.passed_names)
    variables |= tarball_source(request).for_fallback(mounts)
    return variables, mounts
