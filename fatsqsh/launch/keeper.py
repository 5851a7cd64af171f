"""The process that starts a container, holds its mounts, and takes it down after the last task.

It is no task's child, so the container outlives the task that started it.
"""

from __future__ import annotations

import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from fatsqsh.launch import meeting
from fatsqsh.launch.meeting import Reply, Running
from fatsqsh.launch.peers import Arrival, Peers
from fatsqsh.support import context, tasks
from fatsqsh.support.errors import Failure, UsageError
from fatsqsh.support.listener import Listener
from fatsqsh.support.masking import mask

# Slurm sends a step's signals to all of its processes. The file system must outlast them, so that
# the tasks can still read their own code as they handle one. squashfuse inherits the ignoring.
_IGNORED = "HUP INT QUIT TERM USR1 USR2 ALRM TSTP TTIN TTOU XCPU"
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_STOP = 15


class Started(NamedTuple):
    running: Running
    namespaces: Sequence[int]


Start = Callable[[ExitStack], Started]


class _Notes(Listener):
    """The keeper has no output of its own."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def note(self, text: str) -> None:
        self.lines.append(text)


def start_keeper(server: socket.socket, start: Start, first: Arrival) -> None:
    """Fork it off. The caller must have no threads."""
    peers = Peers()
    peers.add(os.getpid(), first._replace(step="starter", peers=1))
    child = os.fork()
    if child:
        with suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(child, 0)
        return
    try:
        _detach(server)
        notes = _Notes()
        with context.using(context.Context(notes)):
            _serve(server, start, peers, notes.lines)
    finally:
        _leave()


def _leave() -> NoReturn:
    os._exit(0)  # a child must never return into its parent's code


def _detach(server: socket.socket) -> None:
    """Let go of all that is the task's: Slurm waits for its output to close, and MPI for PMI_FD."""
    for name in _IGNORED.split():
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    if os.fork():
        _leave()
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2 and int(name) != server.fileno():
            with suppress(OSError):  # the listing's own descriptor is closed already
                os.close(int(name))


def _serve(server: socket.socket, start: Start, peers: Peers, notes: list[str]) -> None:
    """The start runs in a thread, so that it is given up if every task is cancelled meanwhile."""
    waiting: list[socket.socket] = []
    # The socket closes first. A task that comes during the clean-up then starts a keeper anew.
    with (
        ExitStack() as mounts,
        tasks.Task(lambda: start(mounts), grace=_SECONDS_TO_STOP) as starting,
        server,
    ):
        while _has_caller(server, 0) or peers.need_container():
            if _has_caller(server, 0.005 if waiting else _SECONDS_BETWEEN_LOOKS):
                waiting += _admit(server, peers)
            while waiting and starting.wait(0):
                with suppress(OSError), waiting.pop(0) as connection:
                    reply, namespaces = _outcome(starting)
                    meeting.send(connection, reply._replace(notes=list(notes)), namespaces)
                    notes.clear()


def _has_caller(server: socket.socket, seconds: float) -> bool:
    readable, _, _ = select.select([server], [], [], seconds)
    return bool(readable)


def _admit(server: socket.socket, peers: Peers) -> list[socket.socket]:
    connection, _ = server.accept()
    connection.settimeout(_SECONDS_TO_STOP)
    with suppress(OSError, EOFError):
        pid = meeting.own_peer(connection)
        if pid is not None:
            arrival, _ = meeting.receive(connection)
            assert isinstance(arrival, Arrival)
            peers.add(pid, arrival)
            return [connection]
    connection.close()
    return []


def _outcome(starting: tasks.Task[Started]) -> tuple[Reply, Sequence[int]]:
    try:
        started = starting.result()
    except UsageError as error:
        return Reply(None, mask(str(error)), status=2), ()
    except Exception as error:
        failure = Failure.of(error)
        lines = [str(failure), *(f"  | {line}" for line in failure.output.splitlines())]
        return Reply(None, "\n".join(lines), status=1), ()
    return Reply(started.running), started.namespaces
