"""Runs one task of a job with the kernels that earlier jobs compiled, and publishes its new ones.

    python3 -c THIS_TEXT SETTINGS COMMAND...

Compilers work in directories of the container, which only the tasks of one node share. The store
on shared storage holds zip files, each written once and renamed into place, so that any number of
jobs can publish at once. An archive has what one job added to one directory, and names the archives
that the job started with. It is used only on top of those, so that no job gets half of a state.

This file imports nothing of ours, because it travels as text.
"""

from __future__ import annotations

import errno
import fcntl
import glob
import hashlib
import itertools
import json
import os
import re
import resource
import shutil
import signal
import stat
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, NoReturn

_LOCAL = Path("/.fatsqsh/kernels")  # the same in every job, since compilers store absolute paths
_RUNNING = _LOCAL / ".running"  # a file for each task that has not succeeded
_STAGING = _LOCAL / ".staging"  # a directory gets its real name only once it is complete
_INDEX = "index.json"  # the member of an archive that lists its files
_SECONDS_TO_FETCH = 120
_SECONDS_TO_PUBLISH = 60
_SECONDS_TO_SETTLE = 0.3  # a file that stays the same for less may still be growing
_DISK_BLOCK = 4096
_BY_CONTENTS = "contents"  # the scope of a cache that any code may share
# Locks, logs, temporary files, and vLLM's record of which GPUs of one host reach each other.
_NOT_A_KERNEL = re.compile(r".*\.(lock|log|tmp)|tmp\.pid_.*|gpu_p2p_access_cache_.*")
# PyTorch keeps a file of this name in an extension's directory until it has built the extension.
_BUILD_LOCK = "lock"
_FLASHINFER = "FLASHINFER_WORKSPACE_BASE"
_CUBINS = ".cache/flashinfer/cubins"  # under FlashInfer's variable, or else under the home
_NOT_FORWARDED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


class Settings(NamedTuple):
    store: str  # its directory, as the container sees it
    scopes: dict[str, str | None]  # for each compiler's variable, which jobs share its cache
    is_of_group: bool  # kernels of other users may be taken
    mode: int  # of a published file
    source_dir: str


class File(NamedTuple):
    """A plain file, a link or a directory. A directory has no size and no time."""

    mode: int
    size: int = 0
    nanoseconds: int = 0  # ninja compares these


class Index(NamedTuple):
    """Describes one archive, or the sum of the archives that a directory has in the store."""

    builds_on: list[str]  # the names of the archives that must be unpacked first
    files: dict[str, File]  # by their paths in the directory

    @classmethod
    def parse(cls, text: bytes) -> Index:
        builds_on, files = json.loads(text)
        return cls(
            list(map(str, builds_on)), {name: File(*map(int, files[name])) for name in files}
        )


def main(settings: Settings, command: list[str]) -> NoReturn:
    # Python may have added LC_CTYPE to os.environ.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    env = dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0)
    variables = [name for name in settings.scopes if name not in env]
    machine = describe_machine()
    shared = [name for name in variables if settings.scopes[name]]
    if _runs_mounted_code(settings.source_dir, command, env):
        shared = [name for name in shared if settings.scopes[name] == _BY_CONTENTS]
    caches = [CompilerCache(settings, name, machine) for name in shared]
    task = _RUNNING / os.urandom(8).hex()
    try:
        _RUNNING.mkdir(parents=True, exist_ok=True)
        with _locked():
            task.touch()
            _prepare(variables, caches)
    except OSError as error:
        _say(f"running without the kernel cache: {error}")
        _exec(command, env)
    env.update({name: str(_LOCAL / name) for name in variables})
    if "TORCHINDUCTOR_CACHE_DIR" in variables:
        # Inductor keeps these outside its cache, and would compile them even if it needs no kernel.
        env.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    status = _run(command, env)
    with suppress(OSError), _locked():
        if status == 0:
            task.unlink()
        # A task that runs, that failed or that was killed may have left half a kernel.
        finish = CompilerCache.withdraw_removed if os.listdir(_RUNNING) else CompilerCache.publish
        _for_each_cache(_SECONDS_TO_PUBLISH, "publish", finish, caches)
    if os.WIFSIGNALED(status):
        _die_of(os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _runs_mounted_code(source_dir: str, command: list[str], env: dict[str, str]) -> bool:
    """Whether Python may find code on a mount, where it can be edited without a new build."""
    scripts = re.findall(r"[^\s'\"=]+\.py\b", " ".join(command))
    places = [source_dir, ".", *env.get("PYTHONPATH", "").split(":"), *scripts]
    points = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        origin, point = (re.sub(rb"\\(\d{3})", _unescape, word) for word in line.split()[3:5])
        # A source-dir under /tmp is mounted from the image's own /.fatsqsh.
        if point not in (b"/", b"/tmp") and b"/.fatsqsh/" not in origin:
            points.append(os.fsdecode(point) + "/")
    return any(f"{os.path.realpath(place)}/".startswith(tuple(points)) for place in places)


def _unescape(octal: re.Match[bytes]) -> bytes:
    return bytes([int(octal[1], 8)])


def _prepare(variables: list[str], caches: list[CompilerCache]) -> None:
    """Make the compilers' directories, unless another task of this container has."""
    if missing := [cache for cache in caches if not cache.directory.exists()]:
        reserve = shutil.disk_usage(_LOCAL).free // 2  # for what the job itself writes
        _for_each_cache(_SECONDS_TO_FETCH, "fetch", lambda cache: cache.fetch(reserve), missing)
        shutil.rmtree(_STAGING, ignore_errors=True)
    for name in variables:
        (_LOCAL / name).mkdir(exist_ok=True)
    link = _LOCAL / _FLASHINFER / _CUBINS
    if _FLASHINFER in variables and (cubins := _own_cubins()) and not os.path.lexists(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(cubins)


def _own_cubins() -> str | None:
    """The cubins that FlashInfer would find in the container if we left its variable unset."""
    path = os.path.expanduser(f"~/{_CUBINS}")
    return path if os.path.isdir(path) else None


class CompilerCache:
    """One compiler's directory, and its archives. Those are named SCOPE-SERIES-FILES.zip."""

    def __init__(self, settings: Settings, variable: str, machine: list[str]) -> None:
        self.directory = _LOCAL / variable
        self._settings = settings
        self._store = Path(settings.store)
        self._record = _LOCAL / f".{variable}.json"  # what the store has of the directory
        series = _short_hash([machine, variable, variable == _FLASHINFER and _own_cubins()])
        self._prefix = f"{settings.scopes[variable]}-{series}-"

    def fetch(self, reserve: int) -> None:
        """Make the directory, if that leaves `reserve` bytes free on its disk."""
        indexes = {}
        for path in self._archives():
            with _leaving_out(path), zipfile.ZipFile(path) as archive:
                indexes[path] = Index.parse(archive.read(_INDEX))
        while chain := _chain(indexes):
            shutil.rmtree(_STAGING, ignore_errors=True)
            _require_room([indexes[path] for path in chain], reserve)
            _STAGING.mkdir()
            if damaged := next((path for path in chain if not _extract(path)), None):
                del indexes[damaged]
                continue
            stored = Index([path.name for path in chain], _list_files(_STAGING))
            _STAGING.rename(self.directory)
            self._record.write_text(json.dumps(stored))
            return

    def withdraw_removed(self) -> Index:
        """If the job removed a file, remove the archives that would bring it back.

        Returns what the store still has of the directory.
        """
        nothing = Index([], {})
        if not self._record.exists():
            return nothing
        stored = Index.parse(self._record.read_bytes())
        if _kinds(stored.files) <= _kinds(_list_files(self.directory)):
            return stored
        for name in stored.builds_on:
            (self._store / name).unlink(missing_ok=True)
        self._record.unlink()
        return nothing

    def publish(self) -> None:
        stored = self.withdraw_removed()
        files = _list_files(self.directory)
        new = {name: file for name, file in files.items() if file != stored.files.get(name)}
        if not new:
            return
        unfinished = _unfinished(self.directory, files)
        new = {name: file for name, file in new.items() if not f"{name}/".startswith(unfinished)}
        if new:
            name = self._write(Index(stored.builds_on, new))
            stored = Index([*stored.builds_on, name], {**stored.files, **new})
            self._record.write_text(json.dumps(stored))

    def _archives(self) -> list[Path]:
        """This cache's archives that the user may trust, the oldest first."""
        times = {}
        for path in self._store.glob(f"{self._prefix}*.zip"):
            with suppress(OSError):  # prune may remove it
                status = path.lstat()
                if self._settings.is_of_group or status.st_uid == os.geteuid():
                    times[path] = status.st_mtime_ns
        return sorted(times, key=lambda path: times[path])

    def _write(self, index: Index) -> str:
        """Jobs that compiled the same kernels at once write the same name, so one copy stays."""
        name = f"{self._prefix}{_short_hash([sorted(index.builds_on), sorted(index.files)])}.zip"
        unfinished = self._store / f"{os.urandom(8).hex()}.part"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(unfinished, flags, 0o400), "wb") as output:
                with zipfile.ZipFile(
                    output, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
                ) as archive:
                    _pack(self.directory, index, archive)
                output.flush()
                os.fchmod(output.fileno(), self._settings.mode)
                os.fsync(output.fileno())
            unfinished.rename(self._store / name)
        finally:
            unfinished.unlink(missing_ok=True)
        return name


def _chain(indexes: dict[Path, Index]) -> list[Path]:
    """The archives in the order of unpacking, less those that build on a missing archive."""
    chain: dict[str, Path] = {}
    for path in sorted(indexes, key=lambda path: len(indexes[path].builds_on)):
        if all(name in chain for name in indexes[path].builds_on):
            chain[path.name] = path
    return list(chain.values())


def _require_room(indexes: list[Index], reserve: int) -> None:
    sizes = {name: file.size for index in indexes for name, file in index.files.items()}
    needed = sum(sizes.values()) + len(sizes) * _DISK_BLOCK
    if needed > shutil.disk_usage(_LOCAL).free - reserve:
        raise OSError(f"{needed >> 20} MiB would leave the job too little of this node's disk")


def _member(name: str) -> str:
    """A zip's names are UTF-8, and a file's name need not be."""
    return "files/" + os.fsencode(name).decode(errors="backslashreplace")


def _pack(directory: Path, index: Index, archive: zipfile.ZipFile) -> None:
    for name, file in index.files.items():
        if stat.S_ISLNK(file.mode):
            archive.writestr(_member(name), os.readlink(bytes(directory / name)))
        elif stat.S_ISREG(file.mode):
            archive.write(directory / name, _member(name))
        if _describe((directory / name).lstat()) != file:
            raise OSError(f"{name} is still being written")
    archive.writestr(_INDEX, json.dumps(index))


def _extract(path: Path) -> bool:
    """Add an archive's files to the staging directory. Returns False if it is damaged."""
    with _leaving_out(path), zipfile.ZipFile(path) as archive:
        for name, file in sorted(Index.parse(archive.read(_INDEX)).files.items()):
            _extract_file(archive, name, file)
        return True
    return False


def _extract_file(archive: zipfile.ZipFile, name: str, file: File) -> None:
    path = _STAGING / name
    # Of two jobs that ran at once, one may have made a link where the other made a directory.
    if _STAGING not in path.parents or path.name == ".." or path.parent.resolve() != path.parent:
        raise ValueError(f"{name} lies outside its directory")
    if path.is_symlink() or path.is_file():
        path.unlink()
    if stat.S_ISDIR(file.mode):
        path.mkdir(exist_ok=True)
        path.chmod(file.mode & 0o777 | 0o700)
        return
    if stat.S_ISLNK(file.mode):
        os.symlink(archive.read(_member(name)), path)
    else:
        with archive.open(_member(name)) as source, open(path, "xb") as target:
            shutil.copyfileobj(source, target)
        path.chmod(file.mode & 0o777)
    os.utime(path, ns=(file.nanoseconds, file.nanoseconds), follow_symlinks=False)


@contextmanager
def _leaving_out(archive: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damage shows in many ways
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        _say(f"leaving out the kernels of {archive.name}: {error}")


def _list_files(directory: Path) -> dict[str, File]:
    files = {}
    for parent, directories, others in os.walk(directory):
        for name in itertools.filterfalse(_NOT_A_KERNEL.fullmatch, directories + others):
            path = os.path.join(parent, name)
            with suppress(FileNotFoundError):  # a process that the job left may remove it
                file = _describe(os.lstat(path))
                if stat.S_IFMT(file.mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                    files[path[len(f"{directory}/") :]] = file
        directories[:] = itertools.filterfalse(_NOT_A_KERNEL.fullmatch, directories)
    return files


def _describe(status: os.stat_result) -> File:
    if stat.S_ISDIR(status.st_mode):
        return File(status.st_mode)
    return File(status.st_mode, status.st_size, status.st_mtime_ns)


def _kinds(files: dict[str, File]) -> set[tuple[str, int]]:
    return {(name, stat.S_IFMT(file.mode)) for name, file in files.items()}


def _unfinished(directory: Path, files: dict[str, File]) -> tuple[str, ...]:
    """The paths, each ending in a slash, where a compiler is at work or has died at work.

    A kernel is often a directory of several files, so one unfinished file rules out its directory.
    """
    age = time.time() - max(file.nanoseconds for file in files.values()) / 1e9
    time.sleep(max(0, _SECONDS_TO_SETTLE - abs(age)))
    names = set(_open_for_writing(directory))
    for name, file in _list_files(directory).items():
        if file != files.get(name) or os.path.basename(name) == _BUILD_LOCK:
            names.add(name)
    return tuple(f"{os.path.dirname(name) or name}/" for name in names if name in files)


def _open_for_writing(directory: Path) -> Iterator[str]:
    for descriptor in glob.glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError, ValueError):  # it is closed by now, or is of another directory
            name = Path(os.readlink(descriptor)).relative_to(directory)
            is_writable = os.lstat(descriptor).st_mode & stat.S_IWUSR
            # Other containers on this node have the same paths.
            if is_writable and os.path.samefile(descriptor, directory / name):
                yield str(name)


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


def _for_each_cache(
    seconds: int, verb: str, work: Callable[[CompilerCache], object], caches: list[CompilerCache]
) -> None:
    """Work on each cache in a child, which can be left behind if shared storage hangs."""
    pid = os.fork()
    if pid == 0:
        try:
            for cache in caches:
                try:
                    work(cache)
                except Exception as error:
                    _say(f"cannot {verb} the kernels of {cache.directory.name}: {error}")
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
        _exec(command, env)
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


def _exec(command: list[str], env: dict[str, str]) -> NoReturn:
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
