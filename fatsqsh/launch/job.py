"""The variables and the mounts that a job's container gets, and the shell code that starts it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fatsqsh.core import report
from fatsqsh.core.constants import HOME_IN_IMAGE, LOGIN_HOME
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.kernel_store import KernelStore, kernel_store
from fatsqsh.launch.script import job_script, require_short
from fatsqsh.launch.view import UNMOUNTABLE, View, view_of

SCRIPT = "FATSQSH_SCRIPT"
JOB_RECORD = "FATSQSH_JOB_RECORD"  # for slurm/srun-prolog.sh, as is the same name with _PYTHON
NEXT_PROLOG = "FATSQSH_CARRIED_PROLOG"  # the prolog that it runs when it is done
# Where compilers work under --kernel-cache. A read-only image needs a mount there.
KERNEL_DIRECTORY = f"{HOME_IN_IMAGE}/kernels"

# Shell code that runs the job script and then execs the command in "$@".
START = (
    f'eval "${{{SCRIPT}:?must hold the job script}}" || exit; '
    f'unset {SCRIPT} {JOB_RECORD} {JOB_RECORD}_PYTHON {NEXT_PROLOG} {LOGIN_HOME}; exec "$@"'
)

# As pyxis does by default, skip the image's entry point but keep its working directory.
TO_WORKING_DIRECTORY = """
[ -r /etc/rc ] && while read -r line; do
    case $line in 'cd '* | 'mkdir -p '*) eval "${line%% || exit*}" 2>/dev/null ;; esac
done </etc/rc
unset OLDPWD"""


def job_inputs(
    request: Request, result: Answer, images: Sequence[Path]
) -> tuple[dict[str, str], View]:
    """The job's variables, and its view of the host from a root of these images."""
    view = view_of(request, images)
    script = job_script(request, view.home)
    if request.settings.kernel_cache and (store := _kernel_store(request, result)):
        script = store.script + script
        view = view._replace(mounts=[*view.mounts, store.mount])
    # The image's shell reads UTF-8, also where the program that calls the API has another locale.
    script = os.fsdecode(script.encode(errors="surrogateescape"))
    return result.variables() | {SCRIPT: require_short(script)}, view


def _kernel_store(request: Request, result: Answer) -> KernelStore | None:
    try:
        store = kernel_store(request, result)
    except (Failure, OSError) as error:
        report.note(f"running without the kernel cache: {error}")
        return None
    if UNMOUNTABLE.search(store.mount.source):
        report.note(f"running without the kernel cache: {store.mount.source} cannot be mounted")
        return None
    return store


def hook_variables(request: Request) -> dict[str, str]:
    """Those of --env that Enroot's hook for the driver reads, before the job's script has run."""
    given = request.job.variables if request.job else {}
    return {name: given[name] for name in given if name.startswith("NVIDIA_")}


def require_sources(mounts: Sequence[Mount]) -> None:
    for mount in mounts:
        is_optional = mount.is_optional or "nofail" in mount.options.split(",")
        if mount.source.startswith("/") and not is_optional and not os.path.exists(mount.source):
            raise UsageError(f"{mount.origin}: {mount.source} does not exist on this node")
