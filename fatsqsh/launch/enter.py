"""Runs one task in its node's container: joins the namespaces, then execs the command."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.kernel import install_seccomp_filter, pretend_filter
from fatsqsh.core.process import environment_of
from fatsqsh.core.request import digest
from fatsqsh.launch.carried import CARRIED
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.gpus import GPU_VARIABLES
from fatsqsh.launch.owner import (
    NAMESPACES,
    Reply,
    Running,
    StartContainer,
    TaskHello,
    connect,
    listen,
    receive,
    send,
    start_owner,
)

# The host's locale may not exist in the image.
_LOCALE_VARIABLES = ("LANG", "LANGUAGE", "LC_ALL")
_CONNECT_ATTEMPTS = 20


def enter(
    call: object, options: ContainerOptions, start: StartContainer, command: Sequence[str]
) -> NoReturn:
    """Tasks of a step with equal `call`s share a container, so only one task's `start` runs."""
    reply, namespaces = _connect_to_owner(_container_name(call, options), start)
    context.listener().close()
    if reply.running is None:
        if reply.status == 2:
            raise UsageError(reply.error)
        raise Failure(Cause.RUNTIME, reply.error)
    env = task_environment(_task_variables(), reply.running, options)
    _join_namespaces(namespaces)
    directory = options.workdir or reply.running.directory
    try:
        os.chdir(directory)
    except OSError as error:
        raise Failure(Cause.RUNTIME, f"--container-workdir {directory}: {error.strerror}") from None
    _execute([*reply.running.prefix, *command], env)


def join_running_container(command: Sequence[str]) -> NoReturn:
    """Become `command` beside a task of this job, whichever launcher started its container."""
    found = _task_in_a_container()
    if found is None:
        job = context.environ().get("SLURM_JOB_ID")
        node = context.environ().get("SLURMD_NODENAME")
        advice = "--nodelist picks another of its nodes"
        raise Failure(Cause.MISSING, f"job {job} runs no container on {node} now; {advice}")
    proc, env = found
    # The shell is no rank of the running program, and must not talk to its MPI.
    env = {name: value for name, value in env.items() if not name.startswith(("PMI_", "PMIX_"))}
    env["TERM"] = context.environ().get("TERM", "dumb")
    directory = os.open(proc / "cwd", os.O_PATH)
    _join_namespaces([os.open(proc / "ns" / kind, os.O_RDONLY) for kind in NAMESPACES])
    os.fchdir(directory)
    _execute(["/bin/sh", "-c", 'exec "$@"', "fatsqsh", *command], env)


def _task_in_a_container() -> tuple[Path, dict[str, str]] | None:
    """The /proc directory and the variables of the newest such process of this job and node."""
    wanted = {name: context.environ().get(name) for name in ("SLURM_JOB_ID", "SLURMD_NODENAME")}
    for pid in sorted(map(int, filter(str.isdecimal, os.listdir("/proc"))), reverse=True):
        proc = Path("/proc", str(pid))
        with suppress(OSError):  # it has ended, or is another user's
            env = environment_of(proc)
            is_a_task = "SLURM_PROCID" in env and wanted.items() <= env.items()
            if is_a_task and not os.path.samefile(proc / "root", "/"):
                return proc, env
    return None


def _execute(words: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    install_seccomp_filter(pretend_filter(os.uname().machine))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execve(words[0], list(words), env)


def task_environment(
    task_env: Mapping[str, str], running: Running, options: ContainerOptions
) -> dict[str, str]:
    """The task's variables, with the container's on top, as pyxis has it."""
    env = {name: value for name, value in task_env.items() if name not in _LOCALE_VARIABLES}
    env.update(running.env)
    own_names = [*options.env, *GPU_VARIABLES]
    env.update({name: task_env[name] for name in own_names if name in task_env})
    env.update(running.job_variables)
    if "PYTORCH_VERSION" in env and "SLURM_PROCID" in task_env:
        env["RANK"] = task_env["SLURM_PROCID"]
        env["LOCAL_RANK"] = task_env.get("SLURM_LOCALID", "0")
    return env


def _task_variables() -> dict[str, str]:
    """Drops the carried request, and the LC_CTYPE that Python sets itself in the C locale."""
    inherited = context.environ().items()
    variables = {name: value for name, value in inherited if not name.startswith(CARRIED)}
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        variables.pop("LC_CTYPE", None)
    return variables


def _container_name(call: object, options: ContainerOptions) -> str:
    environ = context.environ()
    job = [environ.get(name) for name in ("SLURMD_NODENAME", "SLURM_CLUSTER_NAME", "SLURM_JOB_ID")]
    if step := environ.get("SLURM_STEP_ID"):
        return digest([job, step, repr(options), call])
    return os.urandom(8).hex()  # outside a step, no other task shares the container


def _connect_to_owner(name: str, start: StartContainer) -> tuple[Reply, list[int]]:
    """Retries with a new owner if the container's owner was exiting, or was killed at its start."""
    hello = TaskHello.of_this_task()
    for attempt in range(_CONNECT_ATTEMPTS):
        if server := listen(name):
            with server:
                start_owner(server, start, hello)
        with suppress(ConnectionError, EOFError), connect(name) as connection:
            send(connection, hello)
            reply, namespaces = receive(connection)
            assert isinstance(reply, Reply)
            return reply, namespaces
        time.sleep(0.01 * attempt)
    raise Failure(Cause.RUNTIME, "the process that starts the container keeps being killed")


def _join_namespaces(namespaces: Sequence[int]) -> None:
    """This hides the host's files, so no further Python module can be imported afterwards."""
    libc = ctypes.CDLL(None, use_errno=True)
    current_namespaces = [os.stat(f"/proc/self/ns/{kind}") for kind in NAMESPACES]
    for kind, descriptor, current in zip(NAMESPACES, namespaces, current_namespaces, strict=True):
        already_joined = os.path.samestat(os.fstat(descriptor), current)
        if not already_joined and libc.setns(descriptor, 0):
            reason = os.strerror(ctypes.get_errno())
            raise Failure(Cause.RUNTIME, f"cannot join the container's {kind} namespace: {reason}")
        os.close(descriptor)
