"""Runs child programs: sets their environment, reads their output and kills what they leave.

Also splits a text that is too long for one environment variable over several.
"""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fatsqsh.core import context, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure, NotInstalled

Command = Sequence[str | Path]

# A shell that runs the program, and kills the whole process group once its standard input closes.
# We hold the other end of that pipe, so this happens even if we die of SIGKILL. The watcher in the
# background outlasts the program, which may have left children behind.
_GUARD = """exec 9<&0 </dev/null
{ read -r _ <&9; kill -s KILL 0; } >/dev/null 2>&1 &
"$@" 9<&-
exit"""
# A shell gives a background command no standard input, so that comes in as standard error.
_DETACH = '"$@" <&2 >/dev/null 2>&1 & echo $!'

_PACKAGES = {"mksquashfs": "squashfs-tools", "unsquashfs": "squashfs-tools", "bwrap": "bubblewrap"}
_DISK_FULL = ("No space left on device", "Disk quota exceeded")
_LONGEST_LINE = 1 << 16
_LINES_KEPT = 200
_LINES_SHOWN = 20
_LONGEST_LINE_SHOWN = 2000

# Exit statuses, as shells and timeout(1) give them.
_TIMED_OUT = 124
_CANNOT_RUN = 127
_SIGNALLED = 128  # plus the signal's number

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_LONGEST_VALUE = 120_000  # bytes; Linux limits a variable to 128 KiB
_PART_LENGTH = _LONGEST_VALUE // 4  # a character takes up to four bytes


class Child:
    """A started program, and the last recorded lines of its output."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.tail: deque[str] = deque(maxlen=_LINES_KEPT)

    def lines(self) -> Iterator[str]:
        """Its output as it comes, until it exits."""
        unfinished = b""
        for chunk in self._chunks():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            if len(unfinished) > 2 * _LONGEST_LINE:
                unfinished = _end_of_line(unfinished)
            for line in lines:
                yield line.decode(errors="replace")
        if unfinished:
            yield unfinished.decode(errors="replace")
        self.process.wait()

    def _chunks(self) -> Iterator[bytes]:
        """Read until the program exits, not until EOF: a leftover daemon may keep the pipe open."""
        assert self.process.stdout
        pipe = self.process.stdout.fileno()
        while True:
            tasks.checkpoint()
            if self.process.poll() is None:
                if not _is_readable(pipe, within=tasks.TICK):
                    continue
            elif not _is_readable(pipe, within=0):
                return
            chunk = os.read(pipe, _LONGEST_LINE)
            if not chunk:
                return
            yield chunk

    def record(self, line: str) -> None:
        """Put a line of its output in the build's log, and keep it for `failure`."""
        if line.strip():
            report.log(f"   {line}")
            self.tail.append(mask(line))

    def failure(self, cause: Cause, message: str) -> Failure:
        """A Failure with the program's last lines of output.

        A full disk or a signal replaces `cause`, since the recipe is not to blame for either.
        """
        if self._ran_out_of_space():
            cause = Cause.SPACE
            message += "; the disk is full: free some space, or set --work-dir"
        elif self._was_killed():
            cause = Cause.SIGNAL
            message += "; it was killed, perhaps for lack of memory"
        last_lines = [line[-_LONGEST_LINE_SHOWN:] for line in list(self.tail)[-_LINES_SHOWN:]]
        return Failure(cause, message, "\n".join(last_lines))

    def _ran_out_of_space(self) -> bool:
        output = "\n".join(self.tail)
        return any(phrase in output for phrase in _DISK_FULL)

    def _was_killed(self) -> bool:
        """Python reports a signal as a negative status; a shell in between adds it to 128."""
        status = self.process.returncode
        return status < 0 or _SIGNALLED < status < _SIGNALLED + 32


def _end_of_line(line: bytes) -> bytes:
    """The end of an overlong line. Masking comes first, since half a secret would not match."""
    masked = mask(line.decode(errors="surrogateescape"))
    return masked.encode(errors="surrogateescape")[-_LONGEST_LINE:]


def _is_readable(descriptor: int, within: float) -> bool:
    readable, _, _ = select.select([descriptor], [], [], within)
    return bool(readable)


def clean_environment() -> dict[str, str]:
    """A minimal environment for host programs, since the caller's variables can change results.

    SOURCE_DATE_EPOCH, for example, would make mksquashfs rewrite all file times.
    """
    path = context.environ().get("PATH") or os.defpath
    return {"PATH": f"{path}:/usr/local/bin:/usr/sbin:/sbin", "LC_ALL": "C"}


def which(program: str) -> str | None:
    return shutil.which(program, path=clean_environment()["PATH"])


def require(program: str) -> str:
    """The path of `program`, or a failure that names the package to install."""
    path = which(program)
    if not path:
        package = _PACKAGES.get(program, program)
        raise NotInstalled(f"{program} is not installed", fix=f"install {package}")
    return path


@contextmanager
def spawn(command: Command, env: Mapping[str, str] | None = None) -> Iterator[Child]:
    """Start a program. It and all its descendants are killed when the block ends."""
    program, *arguments = map(str, command)
    words = [require(program), *arguments]
    report.log("$ " + shlex.join(map(_elide_script, words)))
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
            _kill_group(process)


def _elide_script(word: str) -> str:
    if "\n" in word:
        return "…"
    return word


def _kill_group(leader: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)


def attempt(command: Command, env: Mapping[str, str] | None = None) -> Child:
    """Run a program to its end, whatever its status."""
    with spawn(command, env) as child:
        for line in child.lines():
            child.record(line)
    return child


def run(command: Command, cause: Cause, what: str, env: Mapping[str, str] | None = None) -> None:
    """Run a program that has to succeed. `what` names the work in the failure's message."""
    child = attempt(command, env)
    if child.process.returncode:
        raise child.failure(cause, f"{what} failed")


def capture(
    command: Command, env: Mapping[str, str] | None = None, text: str = "", seconds: float = 30
) -> subprocess.CompletedProcess[str]:
    """Run a short query with `text` as its input, and keep its output out of the log.

    `env` is its whole environment. A program that is missing or hangs gives a status, as in a
    shell, and raises nothing.
    """
    program, *arguments = map(str, command)
    words = [which(program) or program, *arguments]
    if env is None:
        env = clean_environment()
    try:
        return subprocess.run(
            words,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            env=env,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        problem = f"{program} did not answer in {seconds:g}s"
        return subprocess.CompletedProcess(words, _TIMED_OUT, stdout="", stderr=problem)
    except OSError as error:
        problem = f"cannot run {program}: {error.strerror}"
        return subprocess.CompletedProcess(words, _CANNOT_RUN, stdout="", stderr=problem)


def start_detached(
    command: Command,
    env: Mapping[str, str] | None = None,
    keeping: Sequence[int] = (),
    source: int = subprocess.DEVNULL,
) -> str:
    """Start a program that may outlive this process, and return its id. Raises OSError.

    It reads from the descriptor `source`, and inherits only those in `keeping` besides.
    """
    started = subprocess.run(
        ["/bin/sh", "-c", _DETACH, "fatsqsh", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=source,
        pass_fds=keeping,
        env={**clean_environment(), **(env or {})},
        cwd="/",
        start_new_session=True,
        text=True,
    )
    if started.returncode:
        raise OSError(f"cannot start {command[0]}")
    return started.stdout.strip()


def foreground(command: Command, env: Mapping[str, str], target: Callable[[], int | None]) -> int:
    """Run a program on our own streams, and return its status.

    Signals are passed on to the process whose id `target` gives, or else to the program.
    """
    # On a terminal the program must stay in our process group, or it could not read the keyboard.
    on_terminal = os.isatty(0)
    process = subprocess.Popen(
        list(command), env={**clean_environment(), **env}, start_new_session=not on_terminal
    )

    def forward(number: int, _: object) -> None:
        if on_terminal and number in _KEYBOARD_SIGNALS:
            return  # the terminal has sent it to the whole group
        with suppress(ProcessLookupError):
            os.kill(target() or process.pid, number)

    try:
        with _handling_signals(forward):
            status = process.wait()
    finally:
        if not on_terminal:
            _kill_group(process)
    if status < 0:
        return _SIGNALLED - status
    return status


@contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for the block, but only in the main thread: Python allows no other to."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (*_KEYBOARD_SIGNALS, *_OTHER_SIGNALS):
            previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


def fits_one_variable(text: str) -> bool:
    return len(os.fsencode(text)) <= _LONGEST_VALUE


def in_parts(name: str, text: str) -> dict[str, str]:
    """Split `text` over the variables NAME_1, NAME_2 and so on, each short enough for Linux."""
    starts = range(0, len(text), _PART_LENGTH)
    return {
        f"{name}_{number}": text[start : start + _PART_LENGTH]
        for number, start in enumerate(starts, 1)
    }


def environment_of(proc: Path) -> dict[str, str]:
    """The variables that the process with this /proc directory started with."""
    env = {}
    for entry in (proc / "environ").read_bytes().split(b"\0"):
        name, has_value, value = os.fsdecode(entry).partition("=")
        if has_value:
            env[name] = value
    return env
