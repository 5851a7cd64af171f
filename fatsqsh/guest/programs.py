"""Runs a step's programs, masks and limits what they print, and says why they failed."""

from __future__ import annotations

import atexit
import codecs
import os
import re
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

from fatsqsh.core.causes import Cause, FailedCommand, InstallError
from fatsqsh.core.constants import STEP_PREFIX
from fatsqsh.core.install import Install
from fatsqsh.core.masking import MaskedStream, Secrets
from fatsqsh.core.network_faults import NetworkFault, main_network_fault_in

# How a shell reports a child that died of SIGHUP, SIGINT, SIGKILL or SIGTERM.
_KILLED_STATUSES = (129, 130, 137, 143)
_RETRY_PAUSES = (2, 8)

# Limits for one command. A verbose build of a large C++ project stays well below both.
_MAX_OUTPUT_BYTES = 256 << 20
_MAX_OUTPUT_LINES = 1_000_000

# Maps a generated requirements file to the user's file that each of its lines came from.
LineOrigins = Mapping[str, Sequence[str]]

_TAIL_BYTES = 1 << 16
_ANNOUNCEMENT = re.compile(rf"({STEP_PREFIX}[\w -]+\n)")


class Program(NamedTuple):
    name: str  # for messages
    command: list[str]
    env: Mapping[str, str]
    directory: Path = Path("/")
    line_origins: LineOrigins | None = None


class NetworkError(InstallError):
    """The recipe is not at fault, so this failure is never remembered for other callers."""

    def __init__(self, message: str, fault: NetworkFault) -> None:
        super().__init__(Cause.DOWNLOAD, f"{message}: {fault.value}")
        self.fault = fault


def run(program: Program) -> None:
    try:
        _run(program)
    except InstallError as error:
        error.failed_command = FailedCommand(program.command, program.env, str(program.directory))
        raise


def _run(program: Program) -> None:
    with subprocess.Popen(
        program.command,
        cwd=program.directory,
        env=program.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        tail = _pass_on_output(process, program.name, program.line_origins or {})
    status = process.returncode
    if status < 0 or status in _KILLED_STATUSES:
        raise InstallError(Cause.SIGNAL, f"{program.name} was killed by signal {abs(status) % 128}")
    if status == 0:
        return
    message = f"{program.name} failed with status {status}"
    if fault := main_network_fault_in(tail):
        raise NetworkError(message, fault)
    raise InstallError(Cause.RECIPE, message)


def run_with_retries(program: Program) -> None:
    """For installers, which are safe to run twice. A recipe's own commands may not be."""
    for pause in _RETRY_PAUSES:
        try:
            return run(program)
        except NetworkError as error:
            if error.fault is not NetworkFault.UNAVAILABLE:
                raise
            print(f"fatsqsh: {error}; trying again in {pause}s", flush=True)
            time.sleep(pause)
    return run(program)


def secrets_of(install: Install, passed: Mapping[str, str]) -> Secrets:
    secrets = Secrets()
    secrets.add_variables(passed, install.passed_names)
    for env in (install.env, *(step.env for step in install.steps)):
        secrets.add_variables(dict(env), secret_names=())
    return secrets


def mask_all_output(secrets: Secrets) -> None:
    """Mask what this process and its children print, from now until it exits.

    Both streams become one pipe, which a thread copies to the real standard output. So tracebacks
    and the message of `sys.exit` are masked too.
    """
    sys.stdout.flush()
    real_output = os.dup(1)
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    os.close(writer)
    exiting = threading.Event()
    pieces = _read_until(reader, exiting.is_set)
    copier = threading.Thread(target=_copy, args=(pieces, real_output, secrets), daemon=True)
    copier.start()

    def finish() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(real_output, 1)
        os.dup2(real_output, 2)
        exiting.set()
        copier.join()

    atexit.register(finish)


def _copy(pieces: Iterator[bytes], target: int, secrets: Secrets) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    stream = MaskedStream(secrets)
    for piece in pieces:
        for text in _ANNOUNCEMENT.split(decoder.decode(piece)):
            # The host must recognise a step's announcement, even if a secret is one of its words.
            if _ANNOUNCEMENT.fullmatch(text):
                _write(target, stream.finish() + text)
            else:
                _write(target, stream.feed(text))
    _write(target, stream.feed(decoder.decode(b"", final=True)) + stream.finish())


def _write(target: int, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    with suppress(OSError):  # a closed or full log must not stop the install
        while data:
            data = data[os.write(target, data) :]


def _pass_on_output(process: subprocess.Popen[bytes], name: str, line_origins: LineOrigins) -> str:
    """Print what a command prints, and return the end of it. Past the limit, kill the command."""
    assert process.stdout
    tail = b""
    size = 0
    lines = 0
    try:
        for data in _read_until(process.stdout.fileno(), lambda: process.poll() is not None):
            size += len(data)
            lines += data.count(b"\n")
            if size > _MAX_OUTPUT_BYTES or lines > _MAX_OUTPUT_LINES:
                process.kill()
                limit = f"{_MAX_OUTPUT_BYTES >> 20} MiB or {_MAX_OUTPUT_LINES:,} lines"
                advice = "make it quieter, or send its output to a file"
                raise InstallError(Cause.RECIPE, f"{name} printed more than {limit}; {advice}")
            sys.stdout.buffer.write(_with_line_origins(data, line_origins))
            sys.stdout.buffer.flush()
            tail = (tail + data)[-_TAIL_BYTES:]
    finally:
        if tail and not tail.endswith(b"\n"):
            print(flush=True)  # the next step's announcement needs a line of its own
    return tail.decode(errors="replace")


def _with_line_origins(data: bytes, line_origins: LineOrigins) -> bytes:
    """Name the user's file where pip's output says "-r PATH (line 2)" or "line 2 of PATH"."""
    for path, origins in line_origins.items():
        pattern = rb"(?:line (\d+) of |-[rc] )?%s(?: \(line (\d+)\))?" % re.escape(path.encode())
        for found in list(re.finditer(pattern, data)):
            number = int(found[1] or found[2] or 0)
            origin = origins[number - 1] if 0 < number <= len(origins) else "the requirements"
            data = data.replace(found[0], os.fsencode(origin), 1)
    return data


def _read_until(pipe: int, has_ended: Callable[[], bool]) -> Iterator[bytes]:
    """Read until `has_ended`, not until EOF: a daemon left behind may hold the pipe open."""
    while True:
        is_last = has_ended()
        if select.select([pipe], [], [], 0 if is_last else 0.05)[0]:
            data = os.read(pipe, 1 << 20)  # one read takes all that a pipe can hold
            if not data:
                return
            yield data
        if is_last:
            return
