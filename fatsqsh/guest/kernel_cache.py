"""Runs one task of a job with the kernels that earlier jobs compiled, and publishes its new ones.

    python3 -c THIS_TEXT SETTINGS COMMAND...

Compilers work in directories of the container, which only the tasks of one node share. The store
on shared storage holds zip files, each written once and renamed into place, so that any number of
jobs can publish at once. This file imports nothing of ours, because it travels as text.
"""

from __future__ import annotations

import fcntl
import glob
import hashlib
import json
import os
import re
import resource
import shutil
import signal
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, NoReturn

_LOCAL = Path("/.fatsqsh/kernels")  # the same in every job, since compilers store absolute paths
_RUNNING = _LOCAL / ".running"  # a file for each task that has not succeeded
_KNOWN = _LOCAL / ".known"  # the time of each file that is in the store already
_SECONDS_TO_FETCH = 120
_SECONDS_TO_PUBLISH = 60
_NOT_A_KERNEL = re.compile(r"\.(lock|tmp|log)$|/tmp\.pid_")
_NOT_FORWARDED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


class Settings(NamedTuple):
    store: str  # its directory, as the container sees it
    scopes: dict[str, str]  # for each compiler's variable, which jobs share its cache
    is_of_group: bool  # kernels of other users may be taken
    mode: int  # of a published file


def main(settings: Settings, command: list[str]) -> NoReturn:
    # Python may have added LC_CTYPE to os.environ.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    env = dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0)
    scopes = {name: scope for name, scope in settings.scopes.items() if name not in env}
    store = Store(settings._replace(scopes=scopes))
    task = _RUNNING / os.urandom(8).hex()
    try:
        for directory in (_RUNNING.name, *scopes):
            (_LOCAL / directory).mkdir(parents=True, exist_ok=True)
        with _locked():
            task.touch()
            if not _KNOWN.exists():
                _KNOWN.write_text("{}")
                _within(_SECONDS_TO_FETCH, "fetch", store.fetch)
    except OSError as error:
        _say(f"running without the kernel cache: {error}")
        _become(command, env)
    env.update({name: str(_LOCAL / name) for name in scopes})
    if "TORCHINDUCTOR_CACHE_DIR" in scopes:
        # Inductor keeps these outside its cache, and would compile them even if it needs no kernel.
        env.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    status = _run(command, env)
    if os.WIFSIGNALED(status):
        _die_of(os.WTERMSIG(status))
    if status == 0:
        # A task that runs, or that was killed, may have left half a kernel.
        with suppress(OSError), _locked():
            task.unlink()
            if not os.listdir(_RUNNING):
                _within(_SECONDS_TO_PUBLISH, "publish", store.publish)
    os._exit(os.WEXITSTATUS(status))


class Store:
    """Its files are named MACHINE-SCOPE-CONTENT.zip, and their members VARIABLE/PATH."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory = Path(settings.store)
        self._machine = _short_hash(describe_machine())

    def fetch(self) -> None:
        known = {}
        for scope in set(self._settings.scopes.values()):
            for path in self._archives(scope):
                try:
                    with zipfile.ZipFile(path) as archive:
                        for member in archive.infolist():
                            if member.filename not in known and self._scope_of(member) == scope:
                                known[member.filename] = _extract(archive, member)
                except Exception as error:  # damage shows in many ways
                    _say(f"leaving out the kernels of {path.name}: {error}")
        _KNOWN.write_text(json.dumps(known))

    def publish(self) -> None:
        known = json.loads(_KNOWN.read_text())
        for scope in set(self._settings.scopes.values()):
            times = {name: time for name, time in self._files(scope) if known.get(name) != time}
            if times:
                self._write(scope, times)
                known.update(times)
        _KNOWN.write_text(json.dumps(known))

    def _archives(self, scope: str) -> list[Path]:
        """Those that this user may trust, the newest first."""
        times = {}
        for path in self._directory.glob(f"{self._machine}-{scope}-*.zip"):
            with suppress(OSError):  # prune may remove it
                status = path.lstat()
                if self._settings.is_of_group or status.st_uid == os.geteuid():
                    times[path] = status.st_mtime
        return sorted(times, key=lambda path: -times[path])

    def _scope_of(self, member: zipfile.ZipInfo) -> str | None:
        variable, *rest = member.filename.split("/")
        return None if ".." in rest else self._settings.scopes.get(variable)

    def _files(self, scope: str) -> Iterator[tuple[str, int]]:
        for variable in self._settings.scopes:
            for path in (_LOCAL / variable).rglob("*"):
                name = str(path.relative_to(_LOCAL))
                is_kernel = path.is_file() and not _NOT_A_KERNEL.search(name)
                if is_kernel and self._settings.scopes[variable] == scope:
                    yield name, path.stat().st_mtime_ns

    def _write(self, scope: str, times: dict[str, int]) -> None:
        """Jobs that compiled the same kernels at once write the same name, so one copy stays."""
        name = f"{self._machine}-{scope}-{_short_hash([os.geteuid(), *sorted(times)])}.zip"
        unfinished = self._directory / f"{os.urandom(8).hex()}.part"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(unfinished, flags, 0o400), "wb") as file:
                with zipfile.ZipFile(
                    file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
                ) as archive:
                    for member, nanoseconds in times.items():
                        archive.write(_LOCAL / member, member)
                        archive.getinfo(member).comment = b"%d" % nanoseconds  # ninja compares them
                file.flush()
                os.fchmod(file.fileno(), self._settings.mode)
                os.fsync(file.fileno())
            unfinished.rename(self._directory / name)
        finally:
            unfinished.unlink(missing_ok=True)


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Returns the file's time. The file gets its name only once its checksum has matched."""
    unfinished = _LOCAL / ".unfinished"
    with archive.open(member) as source, open(unfinished, "wb") as target:
        shutil.copyfileobj(source, target)
    unfinished.chmod(member.external_attr >> 16 & 0o755 | 0o600)
    os.utime(unfinished, ns=(int(member.comment), int(member.comment)))
    path = _LOCAL / member.filename
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished.rename(path)
    return path.stat().st_mtime_ns


def describe_machine() -> list[str]:
    """The GPUs' models, their driver, and the CPU's features, as Inductor compiles for those."""
    wanted = {
        "/proc/driver/nvidia/version": r"\b\d{3}\.\d[\d.]*",
        "/proc/driver/nvidia/gpus/*/information": r"^Model:.*",
        "/sys/module/amdgpu/version": r".+",
        "/sys/class/kfd/kfd/topology/nodes/*/properties": r"^gfx_target_version.*",
        "/proc/cpuinfo": r"^(?:flags|Features)\s.*",
    }
    facts = set()
    for files, pattern in wanted.items():
        for path in glob.glob(files):
            with suppress(OSError):
                facts.update(re.findall(pattern, Path(path).read_text(), re.MULTILINE)[:1])
    return sorted(facts)


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextmanager
def _locked() -> Iterator[None]:
    with open(_LOCAL / ".lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that hangs on the store has the file open


def _within(seconds: int, verb: str, work: Callable[[], None]) -> None:
    """Work in a child, which can be left behind if shared storage hangs."""
    pid = os.fork()
    if pid == 0:
        try:
            work()
        except Exception as error:
            _say(f"cannot {verb} kernels: {error}")
        finally:
            os._exit(0)
    deadline = time.monotonic() + seconds
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            _say(f"cannot {verb} kernels in {seconds}s; going on")
            return
        time.sleep(0.005)


def _run(command: list[str], env: dict[str, str]) -> int:
    """Returns the command's wait status. Signals stay blocked, and are passed on as needed."""
    signals = set(signal.valid_signals()) - _NOT_FORWARDED
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    pid = os.fork()
    if pid == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        _become(command, env)
    # Slurm signals every process of a task, and so does a terminal, whose signals have no sender.
    is_slurms_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    while True:
        received = signal.sigwaitinfo(signals)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
                return status
        elif received.si_code <= 0 and not is_slurms_task:
            os.kill(pid, received.si_signo)


def _become(command: list[str], env: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execve("/bin/sh", ["/bin/sh", "-c", 'exec "$@"', "fatsqsh", *command], env)


def _die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def _say(text: str) -> None:
    print(f"fatsqsh: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])), sys.argv[2:])
