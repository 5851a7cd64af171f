"""Runs a command in a container on this machine."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.errors import Cause
from fatsqsh.launch.job import START, job_inputs
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.host_mounts import host_uv
from fatsqsh.runtime.namespace import Namespaces, probe_namespaces
from fatsqsh.runtime.protocol import Container, Mount
from fatsqsh.runtime.roots import Root, overlay, unpacked
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.sources import base_source
from fatsqsh.support import context, process, report
from fatsqsh.support.errors import Failure, NeedsPlainBuild

# As pyxis does by default, skip the image's entry point but keep its working directory.
_SCRIPT = f"""
echo $$ >{HOST_MOUNT_DIR}/pid
cd /
[ -r /etc/rc ] && while read -r line; do
    case $line in 'cd '*) eval "${{line%% || exit*}}" 2>/dev/null ;; esac
done </etc/rc
. {HOST_MOUNT_DIR}/variables
{START}
"""
_FROM_CALLER = ("TERM", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID")


def run(
    request: Request,
    result: Answer,
    command: list[str],
    variables: dict[str, str],
    mounts: list[Mount],
) -> int:
    """Start `result`'s image, run the install script and then `command`, and return its status."""
    runtime = choose_runtime(request.settings.runtime)
    ours, host_mounts = job_inputs(request, result)
    # After a fallback, the image's new variables must not replace those that the caller gave.
    ours["FATSQSH_OWN_VARIABLES"] = ",".join(variables)
    environ = context.environ()
    inherited = {name: environ[name] for name in _FROM_CALLER if name in environ}
    variables = inherited | variables | ours
    with work_directory(request.settings.work_dir) as work:
        exchange = work / "exchange"
        private = work / "runtime"
        image = Path(result.image)
        exchange.mkdir()
        private.mkdir()
        exports = "".join(
            f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()
        )
        (exchange / "variables").write_bytes(os.fsencode(exports))
        if not image.is_absolute():  # it names a registry image that the cache could not hold
            image = base_source(request).fetch(work, use_cache=False).path
        if not image.is_file():
            raise Failure(Cause.BASE, f"there is no image to run: {image} does not exist")

        def command_pid() -> int | None:
            with suppress(OSError, ValueError):
                return int((exchange / "pid").read_text())
            return None

        with _root(image, work, probe_namespaces(runtime)) as root:
            mounts = [
                Mount(str(exchange), HOST_MOUNT_DIR, writable=True),
                *host_mounts,
                *host_uv(),
                *mounts,
            ]
            launch = runtime.launch(
                Container(root.path, _SCRIPT, command, mounts, for_job=True), private
            )
            return process.foreground([*root.enter, *launch.command], launch.env, command_pid)


@contextmanager
def _root(image: Path, work: Path, namespaces: Namespaces) -> Iterator[Root]:
    with ExitStack() as stack:
        try:
            root = stack.enter_context(overlay([image], work, namespaces))
        except NeedsPlainBuild as why:
            report.note(f"unpacking the image: {why}")
            root = unpacked(image, work, namespaces)
        yield root
