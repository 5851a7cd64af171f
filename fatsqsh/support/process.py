"""Runs every child program: owns its environment, its output and its death."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.masking import mask

Command = Sequence[str | Path]

# We hold the other end of the guard's standard input. If we die, even of SIGKILL, it kills its process group.
# It outlasts the program, which may have left children behind.
_GUARD = """exec 9<&0 </dev/null
{ read -r _ <&9; kill -s KILL 0; } >/dev/null 2>&1 &
"$@" 9<&-
exit"""

_PACKAGES = {"mksquashfs": "squashfs-tools", "unsquashfs": "squashfs-tools", "bwrap": "bubblewrap"}
_FULL = ("No space left on device", "Disk quota exceeded")
_LONGEST_LINE = 1 << 16


class Child:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.tail: deque[str] = deque(maxlen=200)

    def lines(self) -> Iterator[str]:
        """Its output as it comes, until it exits. A daemon that it left behind is not waited for."""
        assert self.process.stdout
        pipe, pending = self.process.stdout.fileno(), b""
        while True:
            tasks.checkpoint()
            exited = self.process.poll() is not None
            if not select.select([pipe], [], [], 0 if exited else tasks.TICK)[0]:
                if exited:
                    break
                continue
            if not (data := os.read(pipe, _LONGEST_LINE)):
                break
            *whole, pending = (pending + data).split(b"\n")
            pending = pending[-_LONGEST_LINE:]
            yield from (line.decode(errors="replace") for line in whole)
        if pending:
            yield pending.decode(errors="replace")
        self.process.wait()

    def record(self, line: str) -> None:
        if line.strip():
            report.log(f"   {line}")
            self.tail.append(mask(line))

    def failure(self, cause: Cause, message: str) -> Failure:
        """Describe its failure. A full disk or a signal outranks `cause`: neither says anything about the recipe."""
        if any(phrase in line for line in self.tail for phrase in _FULL):
            cause, message = (
                Cause.SPACE,
                f"{message}; the disk is full: free some space, or set --work-dir",
            )
        elif self.process.returncode < 0 or 128 < self.process.returncode < 160:
            cause, message = Cause.SIGNAL, f"{message}; it was killed, perhaps for lack of memory"
        return Failure(cause, message, "\n".join(list(self.tail)[-20:]))


def clean_environment() -> dict[str, str]:
    """What a host program needs and no more. SOURCE_DATE_EPOCH, for one, would make mksquashfs rewrite all times."""
    return {
        "PATH": f"{context.environ().get('PATH') or os.defpath}:/usr/local/bin:/usr/sbin:/sbin",
        "LC_ALL": "C",
    }


def which(program: str) -> str | None:
    return shutil.which(program, path=clean_environment()["PATH"])


def require(program: str) -> str:
    if not (path := which(program)):
        raise Failure(
            Cause.RUNTIME, f"{program} is not installed; install {_PACKAGES.get(program, program)}"
        )
    return path


@contextmanager
def spawn(command: Command, env: Mapping[str, str] | None = None) -> Iterator[Child]:
    """Start a program. It and all its descendants are killed when the block ends."""
    words = [require(str(command[0])), *map(str, command[1:])]
    report.log("$ " + shlex.join("…" if "\n" in word else word for word in words))
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "fatsqsh-guard", *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**clean_environment(), **(env or {})},
        cwd="/",
        umask=0o022,
        start_new_session=True,
    ) as process:
        try:
            yield Child(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def attempt(command: Command, env: Mapping[str, str] | None = None) -> Child:
    """Run a program to its end, whatever its status."""
    with spawn(command, env) as child:
        for line in child.lines():
            child.record(line)
    return child


def run(command: Command, cause: Cause, what: str, env: Mapping[str, str] | None = None) -> None:
    child = attempt(command, env)
    if child.process.returncode:
        raise child.failure(cause, f"{what} failed")


def capture(
    command: Command, env: Mapping[str, str] | None = None, text: str = "", seconds: float = 30
) -> subprocess.CompletedProcess[str]:
    """Run a short query, given `text` as input, and keep its answer out of the log. `env` is its whole environment."""
    words = [which(str(command[0])) or str(command[0]), *map(str, command[1:])]
    try:
        return subprocess.run(
            words,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            env=clean_environment() if env is None else env,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(
            words, 124, "", f"{command[0]} did not answer in {seconds:g}s"
        )
    except OSError as error:
        return subprocess.CompletedProcess(
            words, 127, "", f"cannot run {command[0]}: {error.strerror}"
        )


def foreground(command: Command, env: Mapping[str, str], target: Callable[[], int | None]) -> int:
    """Run a program on our own streams, pass signals on to the process that `target` names, and return its status."""
    # On a terminal it must stay in the foreground group, and the terminal itself delivers the keyboard's signals.
    shared = os.isatty(0)
    process = subprocess.Popen(
        list(command), env={**clean_environment(), **env}, start_new_session=not shared
    )

    def forward(number: int, _: object) -> None:
        if not (shared and number in (signal.SIGINT, signal.SIGQUIT)):
            with suppress(ProcessLookupError):
                os.kill(target() or process.pid, number)

    numbers = (
        signal.SIGINT,
        signal.SIGQUIT,
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGUSR1,
        signal.SIGUSR2,
    )
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        status = process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if not shared:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return 128 - status if status < 0 else status
