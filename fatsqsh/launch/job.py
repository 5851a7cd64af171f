"""What a job's container gets besides the image: variables, mounts and a working directory.

With a tarball, the command starts in the image's working directory, as under pyxis. With a copied
checkout it starts in source-dir. With --live or no source, the caller's directory is mounted and
the command starts there. So `python3 train.py` finds its file with a checkout or without.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.container.runtime import Mount
from fatsqsh.container.script import job_script
from fatsqsh.core import report
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.process import fits_one_variable, in_parts, joined_parts
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.kernel_store import KernelStore, kernel_store
from fatsqsh.portable.constants import HEADER_VARIABLE
from fatsqsh.portable.masking import mask_urls
from fatsqsh.sources.checkout import job_checkout

SCRIPT = "FATSQSH_SCRIPT"
_PART_NAMES = "FATSQSH_SCRIPT_PARTS"  # the names of the variables that hold a long script
SQUASH_OPTIONS = "ENROOT_SQUASH_OPTIONS"  # meant for pyxis alone: see slurm/srun.py
JOB_RECORD = "FATSQSH_JOB_RECORD"  # how the variables of slurm/record-job.sh begin
_INSTALLER_ENV = "FATSQSH_INSTALLER_ENV"
_TARBALL_LOGIN = "FATSQSH_TARBALL_LOGIN"

# Shell code that runs the install script and then execs the command in "$@".
START = (
    f'eval "${{{SCRIPT}:?must hold the install script}}" || exit; '
    f"unset {SCRIPT} ${{{_PART_NAMES}-}} {_PART_NAMES} {_INSTALLER_ENV} {SQUASH_OPTIONS} "
    f'{JOB_RECORD}_FILE {JOB_RECORD}_START {JOB_RECORD}_NEXT; exec "$@"'
)

# As pyxis does by default, skip the image's entry point but keep its working directory.
TO_WORKING_DIRECTORY = """cd /
[ -r /etc/rc ] && while read -r line; do
    case $line in 'cd '* | 'mkdir -p '*) eval "${line%% || exit*}" 2>/dev/null ;; esac
done </etc/rc
unset OLDPWD"""


# A mount at one of these would hide what the container needs.
_SYSTEM_DIRECTORY = re.compile(r"/(opt|var|tmp|run)?|/(usr|etc|s?bin|lib\w*|proc|sys|dev)(/.*)?")
# pyxis splits a mount at commas and colons, and has a shell read it.
_UNMOUNTABLE = re.compile(r'[,:$`"\\\n]')


def job_inputs(
    request: Request, result: Answer, is_built: bool = False
) -> tuple[dict[str, str], list[Mount]]:
    """The job's variables and mounts. A hit mounts no input, since a node may lack its path."""
    variables = result.variables()
    script = job_script(request, baked=True) if is_built else _install_script(request, result)
    mounts: list[Mount] = []
    if not result.skip_install and not is_built:
        installer, mounts = _installer_inputs(request)
        variables[_INSTALLER_ENV] = json.dumps(installer)
    if request.settings.kernel_cache and (store := _kernel_store(request, result)):
        script = store.script + script
        mounts.append(store.mount)
    return variables | _script_variables(script), mounts


def _kernel_store(request: Request, result: Answer) -> KernelStore | None:
    try:
        store = kernel_store(request, result)
    except (Failure, OSError) as error:
        report.note(f"running without the kernel cache: {error}")
        return None
    if _UNMOUNTABLE.search(store.mount.source):
        report.note(f"running without the kernel cache: {store.mount.source} cannot be mounted")
        return None
    return store


def printable_job_inputs(
    request: Request, result: Answer
) -> tuple[dict[str, str], list[Mount], list[str]]:
    """`job_inputs` without any secret, and the installer's variables that were left out."""
    variables = result.variables()
    # The script carries the recipe, and a URL in the recipe may have a password or a token.
    recipe = repr((request.recipe.install, request.recipe.job_env))
    if mask_urls(recipe) == recipe:
        variables |= _script_variables(_install_script(request, result))
    if result.skip_install:
        return variables, [], []

    installer, mounts = _installer_inputs(request)
    installer.pop(_TARBALL_LOGIN, None)
    left_out = []
    if installer.pop(HEADER_VARIABLE, None):
        left_out.append(HEADER_VARIABLE)
    for name, value in list(installer.items()):
        if name in request.recipe.install.passed_names or _may_hold_secret(value):
            left_out.append(name)
            del installer[name]
    variables[_INSTALLER_ENV] = json.dumps(installer)
    return variables, mounts, left_out


def _install_script(request: Request, result: Answer) -> str:
    if result.skip_install:
        return job_script(request, baked=True)
    return job_script(request, baked=False, checkout=job_checkout(request, is_mounted=True))


def _script_variables(script: str) -> dict[str, str]:
    """Splits a long script over several variables. `eval "$FATSQSH_SCRIPT"` still runs it."""
    # The image's shell reads UTF-8, also where the program that calls the API has another locale.
    script = os.fsdecode(script.encode(errors="surrogateescape"))
    if fits_one_variable(script):
        return {SCRIPT: script}
    parts = in_parts(SCRIPT, script)
    return {SCRIPT: f"eval {joined_parts(parts)}", _PART_NAMES: " ".join(parts), **parts}


def _may_hold_secret(value: str) -> bool:
    # A proxy may be written as user:password@host, which does not look like a URL.
    has_login = "@" in value.partition("/")[0]
    return has_login or mask(value) != value


def _installer_inputs(request: Request) -> tuple[dict[str, str], list[Mount]]:
    # Imported here to keep a cache hit fast.
    from fatsqsh.container.site import mount_variables
    from fatsqsh.sources.staleness import tarball_source

    variables, mounts = mount_variables(request.recipe.install.passed_names, request.variables)
    variables |= tarball_source(request).for_fallback(mounts)
    return variables, mounts


class WorkingDirectory(NamedTuple):
    directory: str | None = None  # None for the image's working directory
    mounts: Sequence[Mount] = ()

    def command(self, words: Sequence[str]) -> list[str]:
        """Wrap `words` in a `cd` that runs after the install, which creates source-dir."""
        if self.directory is None:
            return list(words)
        return ["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "fatsqsh", self.directory, *words]


def working_directory_of(request: Request, in_image: str | None = None) -> WorkingDirectory:
    """The command starts at the path `in_image`, if it cannot have the caller's directory."""
    if request.tarball or (request.exact and request.exact.had_tarball):
        return WorkingDirectory(in_image)
    checkout = request.checkout
    if checkout and not checkout.is_live:
        source_dir = request.recipe.install.source_dir
        if request.chdir and Path(request.chdir).is_relative_to(checkout.path):
            within = Path(request.chdir).relative_to(checkout.path)
            return WorkingDirectory(str(source_dir / within))
        return WorkingDirectory(in_image or source_dir)
    try:
        directory = os.path.realpath(request.chdir or ".", strict=True)
    except OSError:
        directory = "/"
    if checkout and Path(directory).is_relative_to(checkout.path):
        return WorkingDirectory(directory)
    if _can_be_mounted(directory):
        return WorkingDirectory(directory, [Mount(directory, directory, writable=True)])
    if in_image:
        return WorkingDirectory(in_image)
    problem = f"{request.chdir or directory} cannot be mounted"
    if checkout:
        report.note(f"{problem}, so the command starts in {checkout.path}")
        return WorkingDirectory(checkout.path)
    report.note(f"{problem}, so the command starts where the image says")
    return WorkingDirectory()


def live_mounts(request: Request) -> list[Mount]:
    """A live checkout, at its own path and over source-dir."""
    if request.checkout is None or not request.is_live:
        return []
    path = request.checkout.path
    source_dir = request.recipe.install.source_dir
    for place in (path, source_dir):
        if not _can_be_mounted(place, over_system=place == source_dir):
            raise UsageError(
                f"--live cannot mount {place}: it is the system's, or has one of ,:$`\""
            )
    return [Mount(path, target, writable=True) for target in dict.fromkeys([source_dir, path])]


def _can_be_mounted(path: str, over_system: bool = False) -> bool:
    return not _UNMOUNTABLE.search(path) and (over_system or not _SYSTEM_DIRECTORY.fullmatch(path))


def warn_of_discarded_writes(request: Request) -> None:
    """For a launcher that cannot look at the container's files once the job has ended."""
    if request.checkout and not request.is_live:
        source_dir = request.recipe.install.source_dir
        report.note(f"what the job writes under {source_dir} is discarded; --live keeps it")
