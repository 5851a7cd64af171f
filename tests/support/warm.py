"""Forks commands of fatsqsh from a warm process, which has loaded the package once.

Loading is most of the work of a short command. A forked command still has its own process,
variables, output and signals, so a test can kill or suspend it.
"""

import ctypes
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from functools import partial
from typing import NamedTuple

from fatsqsh.bake import ensure
from fatsqsh.cli.main import main
from tests.support import faults


class Command(NamedTuple):
    argv: list[str]
    faults: dict | None  # a plan for faults.py
    builder: object  # for `build`. With None, it starts containers
    sandbox_init: int | None  # the process in whose namespaces it runs


def start():
    """The warm process is the fork server of `multiprocessing`, and ends when its parent does."""
    multiprocessing.set_forkserver_preload([__name__, "tests.support.warm_up"])
    multiprocessing.forkserver.ensure_running()


class WarmProcess:
    """A forked command, with as much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, env, cwd, stdout, stderr):
        fork_server = multiprocessing.get_context("forkserver")
        self._argv = command.argv
        self._status = None
        self._process = fork_server.Process(target=_run, args=(command, env, cwd, stdout, stderr))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        if self._status is None and self._process.exitcode is not None:
            self._status = self._process.exitcode
            self._process.close()  # it holds two descriptors
        return self._status

    def wait(self, timeout=None):
        if self.poll() is None:
            self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._argv, timeout)

    def kill(self):
        if self.poll() is None:
            self._process.kill()


def _run(command, env, cwd, stdout, stderr):
    _take_streams(stdout, stderr)
    if command.sandbox_init:
        _go_on_in_namespaces_of(command.sandbox_init)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command.argv
    if command.builder:
        ensure.ensure = partial(ensure.ensure, builder=command.builder)
    if command.faults:
        faults.inject(command.faults)
    main()


def _take_streams(stdout, stderr):
    """Open the three standard streams as Python does for a program, and close all else."""
    for number, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def _go_on_in_namespaces_of(pid):
    """Only a child enters a PID namespace. So this returns in a child, and the parent waits."""
    kinds = ["pid", "mnt"]
    if os.geteuid() != 0:
        kinds.insert(0, "user")
    for kind in kinds:
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter {kind}"
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status < 0:
            signal.raise_signal(-status)
        os._exit(status)
