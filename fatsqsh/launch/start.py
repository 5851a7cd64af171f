"""Starts the container of a node's tasks, with the site's hooks, and takes hold of it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.directory import Start, start_of
from fatsqsh.launch.job import START, TO_WORKING_DIRECTORY, job_inputs
from fatsqsh.launch.keeper import Started
from fatsqsh.launch.meeting import NAMESPACES, Running
from fatsqsh.launch.named import JobHasEnded, named_root, sweep_named_roots
from fatsqsh.launch.root import job_root
from fatsqsh.model.request import Request
from fatsqsh.resolve.lookup import lookup
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.host_mounts import host_uv
from fatsqsh.runtime.protocol import Container, Launch, Mount
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.support import context, process, report
from fatsqsh.support.errors import Failure, UsageError

_READY = "fatsqsh-container-is-ready"
# It stops, so that its namespaces, variables and directory can be read at leisure.
_HOLD = f"/bin/sh -c 'echo; echo {_READY} $$; while :; do kill -s STOP $$; done'"
_WITHOUT_ENTRY_POINT = f"{TO_WORKING_DIRECTORY}\nexec {_HOLD}"
_WITH_ENTRY_POINT = f"[ -f /etc/rc ] && exec /bin/sh /etc/rc {_HOLD}\nexec {_HOLD}"

# These are one task's own, or would disturb Enroot's programs. pyxis hides them too.
_HIDDEN_FROM_THE_START = (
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


def start_container(
    request: Request,
    options: ContainerOptions,
    strict: bool,
    job_has_ended: JobHasEnded,
    cleanup: ExitStack,
) -> Started:
    """It answers as `lookup` does: with layers or a fat image on a hit, and else with the base."""
    _require_sources(options.mounts)
    runtime = choose_runtime(request.settings.runtime)
    answer = lookup(request._replace(settings=request.settings._replace(layered=True)))
    if answer.failure:
        report.note(f"falling back to the base image: {answer.failure}")
    if strict and not answer.is_baked:
        raise Failure(Cause.MISSING, f"there is no image for {answer.key}, and --strict is set")
    work = cleanup.enter_context(work_directory(request.settings.work_dir))
    sweep_named_roots(work.parent, job_has_ended)
    kept = None
    if options.name:
        kept = cleanup.enter_context(named_root(work.parent, options.name, answer.key))
    root, answer = cleanup.enter_context(job_root(request, answer, runtime, work, kept))

    if not answer.skip_install:
        request = _with_list_of_files(request)
    variables, host_mounts = job_inputs(request, answer)
    if not answer.skip_install:
        variables["FATSQSH_OWN_VARIABLES"] = ",".join(options.env)
        host_mounts += host_uv()
    start = Start()
    if not options.workdir:
        start = start_of(request)
    caller = (os.geteuid(), os.getegid())
    container = Container(
        root.path,
        script=_WITH_ENTRY_POINT if options.entrypoint else _WITHOUT_ENTRY_POINT,
        arguments=[],
        mounts=[*host_mounts, *start.mounts, *options.mounts],
        for_job=True,
        user=None if options.remap_root else caller,
        started_by=caller,
        mount_home=options.mount_home,
        variables={name: value for name, value in context.environ().items() if name in options.env},
    )
    (work / "runtime").mkdir()
    launch = runtime.launch(container, work / "runtime")
    with _held(root.enter, launch) as proc:
        namespaces = _open_namespaces(proc, cleanup)
        prefix = ["/bin/sh", "-c", START, "fatsqsh", *start.command([])]
        running = Running(_environment_of(proc), variables, os.readlink(proc / "cwd"), prefix)
        return Started(running, namespaces)


def _with_list_of_files(request: Request) -> Request:
    """A large checkout is carried without it. An install needs it if there is no snapshot."""
    checkout = request.checkout
    if checkout is None or checkout.files is not None or keep_snapshot(request):
        return request
    from fatsqsh.sources.scan import scan_checkout  # here, so that a hit does not wait for it

    scanned = scan_checkout(checkout.path, request.settings)
    return request._replace(checkout=checkout._replace(files=scanned.files))


def _require_sources(mounts: Sequence[Mount]) -> None:
    for mount in mounts:
        is_optional = "nofail" in mount.options.split(",")
        if mount.source.startswith("/") and not is_optional and not os.path.exists(mount.source):
            raise UsageError(f"--container-mounts: {mount.source} does not exist on this node")


@contextmanager
def _held(enter: Sequence[str], launch: Launch) -> Iterator[Path]:
    """The /proc directory of the container's first process, which is ended afterwards."""
    env = {name: value for name, value in launch.env.items() if name not in _HIDDEN_FROM_THE_START}
    with process.spawn([*enter, *launch.command], env) as child:
        for line in child.lines():
            if line.startswith(f"{_READY} "):
                yield Path("/proc", line.split()[1])
                return
            child.record(line)
    raise child.failure(Cause.RUNTIME, "the container did not start; try `fatsqsh doctor`")


def _open_namespaces(proc: Path, cleanup: ExitStack) -> list[int]:
    """Open descriptors keep the namespaces alive, with no process in them."""
    namespaces = []
    for kind in NAMESPACES:
        namespaces.append(os.open(proc / "ns" / kind, os.O_RDONLY))
        cleanup.callback(os.close, namespaces[-1])
    return namespaces


def _environment_of(proc: Path) -> dict[str, str]:
    env = {}
    for entry in (proc / "environ").read_bytes().split(b"\0"):
        name, has_value, value = os.fsdecode(entry).partition("=")
        if has_value:
            env[name] = value
    return env
