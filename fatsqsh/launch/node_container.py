"""Starts the container for a node's tasks, with the site's hooks, and opens its namespaces."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fatsqsh.bake.lookup import lookup_for_step, take_over
from fatsqsh.bake.read_request import settings_from
from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.runtime import Launch
from fatsqsh.container.site import unshares_pids
from fatsqsh.container.workdir import choose_parent
from fatsqsh.core import context, process, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import UsageError
from fatsqsh.core.process import environment_of
from fatsqsh.core.request import Answer, Request, RuntimeName
from fatsqsh.core.values import Values
from fatsqsh.launch.carried import carried_call
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.job import START, TO_WORKING_DIRECTORY, require_sources
from fatsqsh.launch.job_request import exact_job, job_request, job_setup
from fatsqsh.launch.named import JobHasEnded, shared_namespaces, sweep_named_roots
from fatsqsh.launch.owner import NAMESPACES, Running, Started
from fatsqsh.launch.start import prepare

_READY_MARKER = "fatsqsh-container-is-ready"
# The first process stops itself, so that its namespaces, variables and cwd can be read from /proc.
_STOP_SELF = f"/bin/sh -c 'echo; echo {_READY_MARKER} $$; while :; do kill -s STOP $$; done'"
_WITHOUT_ENTRY_POINT = f"{TO_WORKING_DIRECTORY}\nexec {_STOP_SELF}"
_WITH_ENTRY_POINT = f"[ -f /etc/rc ] && exec /bin/sh /etc/rc {_STOP_SELF}\nexec {_STOP_SELF}"

# These belong to a single task, or would disturb Enroot's programs. pyxis hides them too.
_HIDDEN_FROM_ENROOT = (
    "PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_TASK_PID",
    "PMIX_RANK",
    "PMI_FD",
    "ENROOT_LIBRARY_PATH",
    "ENROOT_SYSCONF_PATH",
)


def answer_on_node(values: Values, options: ContainerOptions) -> tuple[Request, Answer]:
    """The answer that came with the srun line, or else a lookup of layers or a fat image."""
    if carried := carried_call(values):
        request, decided = carried
        if decided.failure:  # only a failure of the recipe is carried
            raise decided.failure
        settings = request.settings.with_node_cache_of(settings_from(values))
        request = request._replace(settings=settings)
        return request, take_over(request, decided)
    job = job_setup(values, has_workdir=bool(options.workdir))
    if values.key:
        return exact_job(values, job)
    request = job_request(values, job, is_live_by_default=False)
    return request, lookup_for_step(request.as_layered())


def start_container(
    request: Request,
    answer: Answer,
    options: ContainerOptions,
    strict: bool,
    job_has_ended: JobHasEnded,
    cleanup: ExitStack,
) -> Started:
    require_sources([*options.mounts, *(request.job.mounts if request.job else ())])
    if request.checkout and request.is_live and not os.path.isdir(request.checkout.path):
        raise UsageError(f"{request.checkout} is not on this node; --no-live runs a copy of it")
    runtime = choose_runtime(request.settings.runtime)
    if runtime.name is RuntimeName.ENROOT and unshares_pids():
        advice = "set it to n for this step"
        raise UsageError(f"tasks cannot join the namespace that ENROOT_UNSHARE_PID makes; {advice}")
    if answer.failure and not strict:
        report.note(f"falling back: {answer.failure}")
    sweep_named_roots(choose_parent(request.settings.work_dir), job_has_ended)
    job = cleanup.enter_context(prepare(request, answer, runtime, strict, options))
    if request.job is None and options.remap_root is None:  # as on a launcher's line for pyxis
        options = options._replace(remap_root="PMIX_RANK" not in context.environ())
    script = _WITH_ENTRY_POINT if options.entrypoint else _WITHOUT_ENTRY_POINT
    with _stopped_container(job.launch(script, [], options)) as proc:
        namespaces = _open_namespaces(proc, cleanup)
        if options.name:
            namespaces = cleanup.enter_context(shared_namespaces(job.root, namespaces))
        prefix = ["/bin/sh", "-c", START, "fatsqsh", *job.view.command([])]
        running = Running(environment_of(proc), job.variables, os.readlink(proc / "cwd"), prefix)
        return Started(running, namespaces)


@contextmanager
def _stopped_container(launch: Launch) -> Iterator[Path]:
    """Yields the /proc directory of the container's first process, and ends that process after."""
    env = {name: value for name, value in launch.env.items() if name not in _HIDDEN_FROM_ENROOT}
    with process.spawn(launch.command, env) as child:
        for line in child.lines():
            if line.startswith(f"{_READY_MARKER} "):
                yield Path("/proc", line.split()[1])
                return
            child.record(line)
    raise child.failure(Cause.RUNTIME, "the container did not start; try `fatsqsh doctor`")


def _open_namespaces(proc: Path, cleanup: ExitStack) -> Sequence[int]:
    """Open descriptors keep the namespaces alive, with no process in them."""
    namespaces = []
    for kind in NAMESPACES:
        namespaces.append(os.open(proc / "ns" / kind, os.O_RDONLY))
        cleanup.callback(os.close, namespaces[-1])
    return namespaces
