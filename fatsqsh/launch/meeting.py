"""Where the tasks of one node meet the keeper of their container: an abstract Unix socket.

Only one process can bind its name, which elects the task that starts the keeper. The name goes
with the keeper, however that ends, so there is no lock to go stale.
"""

from __future__ import annotations

import errno
import os
import pickle
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.support.errors import Failure

# What a task joins, in this order. It keeps the host's PID, IPC and network namespaces.
NAMESPACES = ("user", "cgroup", "mnt")

_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid


class Running(NamedTuple):
    """What a task needs in order to run in a container, besides its namespaces."""

    env: Mapping[str, str]  # the container's own
    job_variables: Mapping[str, str]  # ours, such as the install script
    directory: str
    prefix: Sequence[str]  # the words that run the install script, and then the task's command


class Reply(NamedTuple):
    running: Running | None
    error: str = ""  # why there is no container
    status: int = 0  # with which the task then exits
    notes: Sequence[str] = ()  # for the user. Only the first task gets them


def listen(name: str) -> socket.socket | None:
    """None if another task was first."""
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
        if own_peer(connection) is None:
            raise Failure(Cause.RUNTIME, "another user holds the name of this container")
    except BaseException:
        connection.close()
        raise
    return connection


def own_peer(connection: socket.socket) -> int | None:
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
