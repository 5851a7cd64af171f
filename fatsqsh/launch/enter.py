"""One task's way into its node's container: it joins the namespaces, and becomes the command."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fatsqsh.guest.errors import Cause
from fatsqsh.launch import meeting
from fatsqsh.launch.carried import CARRIED
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.keeper import Start, start_keeper
from fatsqsh.launch.meeting import Reply, Running
from fatsqsh.launch.peers import Arrival
from fatsqsh.model.key import digest
from fatsqsh.runtime.seccomp import install_pretend_filter
from fatsqsh.support import context, report
from fatsqsh.support.errors import Failure, UsageError

# The host's locale may not exist in the image.
_LOCALE = ("LANG", "LANGUAGE", "LC_ALL")
_TRIES = 20


def enter(
    call: object, options: ContainerOptions, start: Start, command: Sequence[str]
) -> NoReturn:
    """Tasks share a container if their `call`s are equal. Only the first one's `start` runs."""
    reply, namespaces = _meet(_container_name(call, options), start)
    for note in reply.notes:
        report.note(note)
    context.listener().close()
    if reply.running is None:
        if reply.status == 2:
            raise UsageError(reply.error)
        raise Failure(Cause.RUNTIME, reply.error)
    env = task_environment(_own_variables(), reply.running, options)
    _join(namespaces)
    directory = options.workdir or reply.running.directory
    try:
        os.chdir(directory)
    except OSError as error:
        raise Failure(Cause.RUNTIME, f"--container-workdir {directory}: {error.strerror}") from None
    install_pretend_filter()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    words = [*reply.running.prefix, *command]
    os.execve(words[0], words, env)


def task_environment(
    own: Mapping[str, str], running: Running, options: ContainerOptions
) -> dict[str, str]:
    """The task's variables, with the container's on top, as pyxis has it."""
    env = {name: value for name, value in own.items() if name not in _LOCALE}
    env.update(running.env)
    env.update({name: own[name] for name in options.env if name in own})
    env.update(running.job_variables)
    if "PYTORCH_VERSION" in env and "SLURM_PROCID" in own:
        env["RANK"] = own["SLURM_PROCID"]
        env["LOCAL_RANK"] = own.get("SLURM_LOCALID", "0")
    return env


def _own_variables() -> dict[str, str]:
    """Without the request, and the LC_CTYPE that Python gives itself where the locale is C."""
    inherited = context.environ().items()
    variables = {name: value for name, value in inherited if not name.startswith(CARRIED)}
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        variables.pop("LC_CTYPE", None)
    return variables


def _container_name(call: object, options: ContainerOptions) -> str:
    environ = context.environ()
    job = [environ.get(name) for name in ("SLURMD_NODENAME", "SLURM_CLUSTER_NAME", "SLURM_JOB_ID")]
    if options.name:
        return digest([job, options.name, call])
    if step := environ.get("SLURM_STEP_ID"):
        return digest([job, step, repr(options), call])
    return os.urandom(8).hex()  # outside a step, it has no peers


def _meet(name: str, start: Start) -> tuple[Reply, list[int]]:
    """A keeper may be just ending, or be killed as it starts. Then the next try starts another."""
    arrival = Arrival.of_this_task()
    for attempt in range(_TRIES):
        if server := meeting.listen(name):
            with server:
                start_keeper(server, start, arrival)
        with suppress(ConnectionError, EOFError), meeting.connect(name) as connection:
            meeting.send(connection, arrival)
            reply, namespaces = meeting.receive(connection)
            assert isinstance(reply, Reply)
            return reply, namespaces
        time.sleep(0.01 * attempt)
    raise Failure(Cause.RUNTIME, "the process that starts the container keeps being killed")


def _join(namespaces: Sequence[int]) -> None:
    """Afterwards the host's files are out of reach, and so is any module that is not loaded."""
    libc = ctypes.CDLL(None, use_errno=True)
    own = [os.stat(f"/proc/self/ns/{kind}") for kind in meeting.NAMESPACES]
    for kind, descriptor, current in zip(meeting.NAMESPACES, namespaces, own, strict=True):
        is_ours = os.path.samestat(os.fstat(descriptor), current)
        if not is_ours and libc.setns(descriptor, 0):
            reason = os.strerror(ctypes.get_errno())
            raise Failure(Cause.RUNTIME, f"cannot join the container's {kind} namespace: {reason}")
        os.close(descriptor)
