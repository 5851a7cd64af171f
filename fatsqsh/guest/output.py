"""All that the guest and its steps print: masked in one place, and limited."""

from __future__ import annotations

import atexit
import codecs
import os
import re
import select
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Callable, Iterator, Mapping

from fatsqsh.guest.common import STEP_PREFIX
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.masking import MaskedStream, Secrets
from fatsqsh.guest.recipe import Install

# Of one command. A verbose build of a large C++ project stays well below both.
MAX_OUTPUT_BYTES = 256 << 20
MAX_OUTPUT_LINES = 1_000_000

_TAIL_BYTES = 1 << 16
_ANNOUNCEMENT = re.compile(rf"({STEP_PREFIX}[\w -]+\n)")


def secrets_of(install: Install, passed: Mapping[str, str]) -> Secrets:
    secrets = Secrets()
    secrets.add_variables(passed, install.passed_names)
    for env in (install.env, *(step.env for step in install.steps)):
        secrets.add_variables(dict(env), secret_names=())
    secrets.add_from_urls(os.environ.get("FATSQSH_TARBALL", ""))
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
            select.select([], [target], [])  # the job may have made it non-blocking
            with suppress(BlockingIOError):
                data = data[os.write(target, data) :]


def pass_on_output(process: subprocess.Popen[bytes], name: str) -> str:
    """Print what a command prints, and return the end of it. Past the limit, kill the command."""
    assert process.stdout
    tail = b""
    size = 0
    lines = 0
    try:
        for data in _read_until(process.stdout.fileno(), lambda: process.poll() is not None):
            size += len(data)
            lines += data.count(b"\n")
            if size > MAX_OUTPUT_BYTES or lines > MAX_OUTPUT_LINES:
                process.kill()
                limit = f"{MAX_OUTPUT_BYTES >> 20} MiB or {MAX_OUTPUT_LINES:,} lines"
                advice = "make it quieter, or send its output to a file"
                raise InstallError(Cause.RECIPE, f"{name} printed more than {limit}; {advice}")
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            tail = (tail + data)[-_TAIL_BYTES:]
    finally:
        if tail and not tail.endswith(b"\n"):
            print(flush=True)  # the next step's announcement needs a line of its own
    return tail.decode(errors="replace")


def _read_until(pipe: int, has_ended: Callable[[], bool]) -> Iterator[bytes]:
    """A daemon that a command left behind holds the pipe open, so its end may never come."""
    while True:
        is_last = has_ended()
        if select.select([pipe], [], [], 0 if is_last else 0.05)[0]:
            data = os.read(pipe, 1 << 20)  # one read takes all that a pipe can hold
            if not data:
                return
            yield data
        if is_last:
            return
