"""The container's owner: a process that starts the container, holds its mounts and cleans up.

A node's tasks connect to the owner over an abstract Unix socket. Only one task can bind the
socket's name, and that task forks the owner. The kernel frees the name when the owner ends, so
there is no lock to go stale. The owner detaches from that task, and stays until the last task has
ended.
"""

from __future__ import annotations

import errno
import os
import pickle
import re
import select
import signal
import socket
import struct
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from fatsqsh.core import context, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure, UsageError

# Joined in this order. net, ipc and uts are the host's unless the site sets ENROOT_UNSHARE_*.
NAMESPACES = ("user", "cgroup", "net", "ipc", "uts", "mnt")

_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid

# Slurm signals every process of a step. The owner, and squashfuse by inheritance, ignore these
# signals, so that the tasks can still read the image while they handle one.
_IGNORED_SIGNALS = "HUP INT QUIT TERM USR1 USR2 ALRM TSTP TTIN TTOU XCPU"
_STDERR = 2
_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 15

# How long to wait for a task that has not connected, when there is no slurmstepd to watch.
_LATE_TASK_SECONDS = 5


class Running(NamedTuple):
    """What a task needs in order to run in a container, besides its namespaces."""

    env: Mapping[str, str]  # the container's environment
    job_variables: Mapping[str, str]  # set by fatsqsh, such as the job script
    directory: str
    prefix: Sequence[str]  # the words that run the job script, and then the task's command


class Reply(NamedTuple):
    running: Running | None
    error: str = ""  # why there is no container
    status: int = 0  # the task's exit status after an error


def listen(name: str) -> socket.socket | None:
    """Bind the container's socket. None if another task has already bound it."""
    server = socket.socket(socket.AF_UNIX)
    try:
        server.bind(_address(name))
    except OSError as error:
        server.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    server.listen(socket.SOMAXCONN)
    return server


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(_address(name))
        if same_user_pid(connection) is None:
            raise Failure(Cause.RUNTIME, "another user holds the name of this container")
    except BaseException:
        connection.close()
        raise
    return connection


def same_user_pid(connection: socket.socket) -> int | None:
    """The process at the other end, if it is this user's. Any user can reach an abstract socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return int(pid) if uid == os.geteuid() else None


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [b"\0"], descriptors)
    connection.sendall(pickle.dumps(message))


def receive(connection: socket.socket) -> tuple[object, list[int]]:
    """Raises EOFError if the other side has gone."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, len(NAMESPACES))
    with connection.makefile("rb") as file:
        try:
            return pickle.load(file), descriptors
        except pickle.UnpicklingError:
            raise EOFError from None


def _address(name: str) -> str:
    return f"\0fatsqsh-{os.geteuid()}-{name}"


class Started(NamedTuple):
    running: Running
    namespaces: Sequence[int]


StartContainer = Callable[[ExitStack], Started]


def start_owner(server: socket.socket, start: StartContainer, first: TaskHello) -> None:
    """Fork the container's owner. The calling process must have no threads."""
    peers = Peers()
    peers.add(os.getpid(), first._replace(step="starter", peers=1))
    child = os.fork()
    if child:
        with suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(child, 0)
        return
    try:
        detach(keeping=[server.fileno(), _STDERR])
        _serve(server, partial(_start_and_fall_silent, start), peers)
    finally:
        _exit_child()


def _start_and_fall_silent(start: StartContainer, cleanup: ExitStack) -> Started:
    """Until the container runs, the owner reports to the first task's standard error."""
    try:
        return start(cleanup)
    finally:
        context.listener().close()
        _to_null(_STDERR)


def _exit_child() -> NoReturn:
    os._exit(0)  # a child must never return into its parent's code


def detach(keeping: Collection[int] = ()) -> None:
    """Drop the task's session and descriptors: Slurm waits for stdout to close, MPI for PMI_FD."""
    for name in _IGNORED_SIGNALS.split():
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    if os.fork():
        _exit_child()
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))).difference(keeping):
        if descriptor <= _STDERR:
            _to_null(descriptor)
        else:
            with suppress(OSError):  # the listing's own descriptor is closed already
                os.close(descriptor)


def _to_null(stream: int) -> None:
    with open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), stream)


def _serve(server: socket.socket, start: StartContainer, peers: Peers) -> None:
    """Answer the tasks. `start` runs in a thread, to be abandoned if every task is cancelled."""
    waiting: list[socket.socket] = []
    # The socket closes first, so a task that connects during the clean-up starts a new owner.
    with (
        ExitStack() as mounts,
        tasks.Task(lambda: start(mounts), grace=_SECONDS_TO_STOP) as starting,
        server,
    ):
        while _has_connection(server, 0) or peers.need_container():
            if _has_connection(server, 0.005 if waiting else _POLL_SECONDS):
                waiting += _accept_task(server, peers)
            while waiting and starting.wait(0):
                with suppress(OSError), waiting.pop(0) as connection:
                    send(connection, *_start_result(starting))


def _has_connection(server: socket.socket, seconds: float) -> bool:
    readable, _, _ = select.select([server], [], [], seconds)
    return bool(readable)


def _accept_task(server: socket.socket, peers: Peers) -> list[socket.socket]:
    connection, _ = server.accept()
    connection.settimeout(_SECONDS_TO_STOP)
    with suppress(OSError, EOFError):
        pid = same_user_pid(connection)
        if pid is not None:
            hello, _ = receive(connection)
            assert isinstance(hello, TaskHello)
            peers.add(pid, hello)
            return [connection]
    connection.close()
    return []


def _start_result(starting: tasks.Task[Started]) -> tuple[Reply, Sequence[int]]:
    try:
        started = starting.result()
    except UsageError as error:
        return Reply(None, mask(str(error)), status=2), ()
    except Exception as error:
        failure = Failure.of(error)
        lines = [str(failure), *(f"  | {line}" for line in failure.output.splitlines())]
        if failure.log:
            lines.append(f"fatsqsh: full log: {failure.log}")
        return Reply(None, "\n".join(lines), status=1), ()
    return Reply(started.running), started.namespaces


class Process(NamedTuple):
    """A pid with its start time, because the kernel reuses pids."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> Process:
        status = _read_stat(pid)
        return cls(pid, status.started if status else "")

    @property
    def is_alive(self) -> bool:
        status = _read_stat(self.pid)
        return status is not None and status.started == self.started and status.state != "Z"


class _ProcessStat(NamedTuple):
    name: str
    state: str
    parent: int
    started: str


class TaskHello(NamedTuple):
    """The message that a task sends when it connects to the container's owner."""

    step: str
    peers: int  # how many tasks its step has on this node
    step_daemon: Process | None  # slurmstepd, which ends with the step

    @classmethod
    def of_this_task(cls) -> TaskHello:
        step = context.environ().get("SLURM_STEP_ID", "")
        if not step:
            return cls("", 1, None)
        return cls(step, tasks_on_this_node(), _step_daemon())


class Peers:
    """The container's tasks, also those yet to connect: one may end before another starts."""

    def __init__(self) -> None:
        self._tasks: set[Process] = set()
        self._expected: dict[TaskHello, int] = {}
        self._last_connected = time.monotonic()

    def add(self, pid: int, hello: TaskHello) -> None:
        self._tasks.add(Process.of(pid))
        self._expected[hello] = self._expected.get(hello, hello.peers) - 1
        self._last_connected = time.monotonic()

    def need_container(self) -> bool:
        self._tasks = {task for task in self._tasks if task.is_alive}
        if self._tasks:
            return True
        return any(self._may_connect(step) for step, left in self._expected.items() if left > 0)

    def _may_connect(self, hello: TaskHello) -> bool:
        if hello.step_daemon:
            return hello.step_daemon.is_alive
        return time.monotonic() - self._last_connected < _LATE_TASK_SECONDS


def tasks_on_this_node() -> int:
    """Slurm writes the counts of all the step's nodes like 8(x3),4."""
    environ = context.environ()
    counts: list[int] = []
    listed = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    for count, times in re.findall(r"(\d{1,6})(?:\(x(\d{1,6})\))?", listed):
        counts += [int(count)] * int(times or 1)
    node = environ.get("SLURM_NODEID", "0")
    if node.isdecimal() and int(node) < len(counts):
        return counts[int(node)]
    return 1


def _step_daemon() -> Process | None:
    pid = os.getppid()
    while status := _read_stat(pid):
        if status.name == "slurmstepd":
            return Process(pid, status.started)
        pid = status.parent
    return None


def _read_stat(pid: int) -> _ProcessStat | None:
    try:
        line = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    # The name stands in brackets, and may itself hold any character.
    name, _, rest = line.partition("(")[2].rpartition(") ")
    fields = rest.split()
    return _ProcessStat(name, state=fields[0], parent=int(fields[1]), started=fields[19])
