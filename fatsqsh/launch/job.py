"""What a job's container gets besides the image: variables, mounts and a working directory.

With a tarball, the command starts in the image's working directory, as under pyxis. With a copied
checkout it starts in source-dir. With --live or no source, the caller's directory is mounted and
the command starts there. So `python3 train.py` finds its file with a checkout or without.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.container.runtime import Mount
from fatsqsh.core import report
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.kernel_store import KernelStore, kernel_store
from fatsqsh.launch.script import job_script, require_short

SCRIPT = "FATSQSH_SCRIPT"
JOB_RECORD = "FATSQSH_JOB_RECORD"  # how the variables of slurm/srun-prolog.sh begin
NEXT_PROLOG = "FATSQSH_CARRIED_PROLOG"  # the prolog that it runs when it is done

# Shell code that runs the job script and then execs the command in "$@".
START = (
    f'eval "${{{SCRIPT}:?must hold the job script}}" || exit; '
    f'unset {SCRIPT} {JOB_RECORD}_FILE {JOB_RECORD}_START {NEXT_PROLOG}; exec "$@"'
)

# As pyxis does by default, skip the image's entry point but keep its working directory.
TO_WORKING_DIRECTORY = """
[ -r /etc/rc ] && while read -r line; do
    case $line in 'cd '* | 'mkdir -p '*) eval "${line%% || exit*}" 2>/dev/null ;; esac
done </etc/rc
unset OLDPWD"""


# A mount at one of these would hide what the container needs.
_SYSTEM_DIRECTORY = re.compile(r"/(opt|var|tmp|run)?|/(usr|etc|s?bin|lib\w*|proc|sys|dev)(/.*)?")
# pyxis splits a mount at commas and colons, and has a shell read it.
_UNMOUNTABLE = re.compile(r'[,:$`"\\\n]')


def job_inputs(request: Request, result: Answer) -> tuple[dict[str, str], list[Mount]]:
    """The job's variables and mounts."""
    script = job_script(request)
    mounts = []
    if request.settings.kernel_cache and (store := _kernel_store(request, result)):
        script = store.script + script
        mounts.append(store.mount)
    # The image's shell reads UTF-8, also where the program that calls the API has another locale.
    script = os.fsdecode(script.encode(errors="surrogateescape"))
    return result.variables() | {SCRIPT: require_short(script)}, mounts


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


class WorkingDirectory(NamedTuple):
    directory: str | None = None  # None for the image's working directory
    mounts: Sequence[Mount] = ()

    def command(self, words: Sequence[str]) -> list[str]:
        """Wrap `words` in a `cd` that runs after the job script, which may create source-dir."""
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
