"""Scans a checkout's file names, contents and executable bits, and archives it as a tar."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from fatsqsh.core import tasks
from fatsqsh.core.build_records import GitState
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import OMITTED_FILE_TEXT
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.request import EXECUTABLE, LINK, PLAIN, Checkout, Settings
from fatsqsh.sources.git import Repository

# sbatch writes job output to the submit directory. If it were in the key, no job would ever hit.
JOB_OUTPUT = re.compile(r"slurm-[0-9_]+\.out")
NOT_READ = "-"  # in place of a file's hash
FOR_OTHERS = stat.S_IRGRP | stat.S_IXGRP | stat.S_IROTH | stat.S_IXOTH
_READ_SIZE = 1 << 20
_LARGEST_UNTRACKED_SOURCE = 1 << 18
_PACKAGE_SUFFIXES = (".whl", ".tar.gz", ".lock", ".toml")
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "meson.build")
_MAX_BUILD_FILES = 100
# Matches build plugins that take the version from git, and direct calls of git.
_ASKS_GIT = re.compile(
    rb"""setuptools[-_](scm|git)|hatch-vcs|use_scm_version|["']scm["']|versioneer|versioningit"""
    rb"""|dynamic[-_]versioning|dunamai|\bpbr\b|["']git["' ]"""
)
_BATCH_SIZE = 8 << 20
_CHECKSUM_LABEL = b"fatsqsh snapshot sha256 "
_ENDING_SIZE = 1536


def scan_checkout(path: str, settings: Settings, is_live: bool = False) -> Checkout:
    scan = _Scan(path, settings)
    try:
        scan.add_directory("")
        private_files = scan.private_files()
        left_out = []
        if is_live:  # the job sees these all the same
            outputs = scan.outputs()
            left_out = [*outputs, *private_files]
            scan.leave_out(left_out)
            # Only by opening a placeholder can an install show that it needs such a file.
            scan.files.update(dict.fromkeys({*outputs} - {*private_files}, PLACEHOLDER_ENTRY))
            private_files = []
        scan.read_files()
        git = scan.git_state()
    except OSError as error:
        advice = "make it readable, or have git ignore it"
        raise UsageError(f"cannot read {error.filename}: {error.strerror}; {advice}") from None
    content = content_of(scan.files)
    return Checkout(path, content, scan.files, scan.sizes, private_files, git, left_out=left_out)


def content_of(files: Mapping[str, str]) -> str:
    lines = [f"{files[name]} {name}" for name in sorted(files)]
    return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()[:32]


def exact_kind_of(status: os.stat_result) -> str | None:
    """The file's whole mode, as a Dockerfile's context keeps it."""
    if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
        return f"{status.st_mode:o}"
    return kind_of(status)


def kind_of(status: os.stat_result) -> str | None:
    """The file's git mode, or None for what a checkout cannot hold, such as a socket."""
    if stat.S_ISLNK(status.st_mode):
        return LINK
    if not stat.S_ISREG(status.st_mode):
        return None
    if status.st_mode & stat.S_IXUSR:
        return EXECUTABLE
    return PLAIN


def pieces_of(path: str, kind: str, size: int) -> Iterator[bytes]:
    """The first `size` bytes of a file, or the target of a link."""
    tasks.checkpoint()
    if kind == LINK:
        yield os.fsencode(os.readlink(path))
        return
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(min(size, _READ_SIZE)):
            size -= len(piece)
            yield piece


def blob_hash(size: int) -> hashlib._Hash:
    """A hash that gives git's blob id once it has been fed the file's `size` bytes."""
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def entry_of(path: Path) -> str:
    """A file's kind and id, as in `Checkout.files`."""
    status = path.lstat()
    return _entry(str(path), kind_of(status) or PLAIN, status.st_size)


def _entry(path: str, kind: str, size: int) -> str:
    return _entry_of_pieces(kind, size, pieces_of(path, kind, size))


def _entry_of_pieces(kind: str, size: int, pieces: Iterable[bytes]) -> str:
    blob = blob_hash(size)
    for piece in pieces:
        blob.update(piece)
    return f"{kind} {blob.hexdigest()}"


PLACEHOLDER_ENTRY = _entry_of_pieces(PLAIN, len(OMITTED_FILE_TEXT), [OMITTED_FILE_TEXT])


class _Scan:
    def __init__(self, top: str, settings: Settings) -> None:
        self.top = top
        self.settings = settings
        self.files: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.untracked: set[str] = set()
        self._repository: Repository | None = None  # the repository around `top`
        self._unread: set[str] = set()
        self._is_real: dict[str, bool] = {}
        self._excluded = cache_and_work_dirs(top, settings)

    def add_directory(self, prefix: str) -> None:
        """`prefix` is empty or ends with a slash."""
        repository = Repository.around(Path(self.top, prefix))
        if repository is None:
            self._add_every_file(prefix)
            return
        excluded = [name.removeprefix(prefix) for name in self._excluded if name.startswith(prefix)]
        listing = repository.list_files(left_out=excluded)
        self._repository = self._repository or (None if prefix else repository)
        self._require_searchable({prefix + name for name in (*listing.known, *listing.unread)})
        self.files.update((prefix + name, entry) for name, entry in listing.known.items())
        self._unread.update(prefix + name for name in listing.unread)
        for name in listing.untracked:
            self._add_untracked(prefix + name)
        self._check_file_count()
        for name in listing.nested:
            nested = prefix + name
            if not self._is_real_directory(nested):
                continue
            if os.path.exists(f"{self.top}/{nested}/.git"):
                self.add_directory(f"{nested}/")
            else:  # a submodule that was not checked out, or was copied without its repository
                self._add_every_file(f"{nested}/")

    def private_files(self) -> list[str]:
        """Untracked files that only their owner may read, unless a umask has made all files so."""

        @cache
        def is_private(name: str) -> bool:
            """A file in a private directory is private too, whatever its own mode."""
            with suppress(OSError):
                if not os.lstat(f"{self.top}/{name}").st_mode & FOR_OTHERS:
                    return True
            return "/" in name and is_private(os.path.dirname(name))

        names = sorted(filter(is_private, self.untracked))
        return [] if names and all(map(is_private, [*self.files, *self._unread])) else names

    def leave_out(self, names: list[str]) -> None:
        self._unread.difference_update(names)

    def outputs(self) -> list[str]:
        """Jobs write their results into a live checkout. Reading those would slow every call."""
        outputs = []
        for name in self.untracked:
            with suppress(OSError):
                is_large = os.lstat(f"{self.top}/{name}").st_size > _LARGEST_UNTRACKED_SOURCE
                if is_large and not name.endswith(_PACKAGE_SUFFIXES):
                    outputs.append(name)
        return outputs

    def read_files(self) -> None:
        kinds = {}
        for name in self._unread:
            path = f"{self.top}/{name}"
            if not self._is_real_directory(os.path.dirname(name)):
                continue
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                continue
            if kind := kind_of(status):
                kinds[name] = kind
                self.sizes[name] = status.st_size
        if sum(self.sizes.values()) > self.settings.max_unpacked_size:
            limit = f"{self.settings.max_unpacked_size} bytes"
            raise too_large(self.top, limit, "--max-unpacked-size")
        for name, kind in kinds.items():
            self.files[name] = _entry(f"{self.top}/{name}", kind, self.sizes[name])

    def git_state(self) -> GitState | None:
        """None unless the project's build asks git, as only then does a commit alter the image."""
        if self._repository is None:
            return None
        names = [name for name in self.files if name.endswith(_BUILD_FILES)]
        for name in sorted(names, key=lambda name: (name.count("/"), name))[:_MAX_BUILD_FILES]:
            path = Path(self.top, name)
            if path.is_file() and _ASKS_GIT.search(path.read_bytes()):
                return self._repository.state(self.files)
        return None

    def _require_searchable(self, tracked: set[str]) -> None:
        """Fail on a directory that cannot be searched: git would report its files as unchanged."""
        directories = {name.rpartition("/")[0] for name in tracked}
        for directory in sorted(directories):
            try:
                os.close(os.open(f"{self.top}/{directory}/.", os.O_RDONLY))
            except PermissionError as error:
                error.filename = f"{self.top}/{directory}"
                raise
            except OSError:  # the directory is gone, which git does notice
                continue

    def _add_every_file(self, prefix: str) -> None:
        pending = [prefix]
        while pending:
            tasks.checkpoint()
            directory = pending.pop()
            for entry in list(os.scandir(f"{self.top}/{directory}")):
                name = directory + entry.name
                if entry.name == ".git" or name in self._excluded:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{name}/")
                else:
                    self._add_untracked(name)
            self._check_file_count()

    def _add_untracked(self, name: str) -> None:
        if not JOB_OUTPUT.fullmatch(os.path.basename(name)):
            self._unread.add(name)
            self.untracked.add(name)

    def _is_real_directory(self, name: str) -> bool:
        """False for a directory replaced by a symlink, whose old files git still lists."""
        if name not in self._is_real:
            path = os.path.normpath(os.path.join(self.top, name))
            self._is_real[name] = os.path.realpath(path) == path and os.path.isdir(path)
        return self._is_real[name]

    def _check_file_count(self) -> None:
        if len(self.files) + len(self._unread) > self.settings.max_members:
            raise too_large(self.top, f"{self.settings.max_members} files", "--max-members")


def cache_and_work_dirs(top: str, settings: Settings) -> list[str]:
    """The caches and the work directory, if they are inside the checkout `top`."""
    names = []
    for directory in filter(None, (settings.cache_dir, settings.work_dir, settings.node_cache)):
        real = _real_path(directory, settings.cache_timeout)
        if real == Path(top):
            raise UsageError(f"{real} cannot be both --source and the cache or --work-dir")
        if real.is_relative_to(top):
            names.append(str(real.relative_to(top)))
    return names


def _real_path(directory: str, seconds: float) -> Path:
    """A directory that hangs is not in the checkout, which has answered."""
    with tasks.Task(lambda: os.path.realpath(directory), grace=0) as resolving:
        return Path(resolving.result() if resolving.wait(seconds) else os.path.abspath(directory))


def too_large(top: str, limit: str, option: str) -> UsageError:
    return UsageError(f"{top} has more than {limit}; check --source, or see {option}")


def archive_of(checkout: Checkout) -> Iterator[bytes]:
    """Yield the tar in batches of a few megabytes. Raises a Failure if the checkout has changed."""
    if checkout.files is None:
        advice = "the cache must be on a shared file system"
        raise Failure(Cause.MISSING, f"the snapshot of {checkout} is not here; {advice}")
    batch = bytearray()
    digest = hashlib.sha256()
    for piece in _pieces(checkout, checkout.files):
        batch += piece
        digest.update(piece)
        if len(batch) >= _BATCH_SIZE:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch) + snapshot_ending(digest.hexdigest())


def snapshot_ending(sha256: str) -> bytes:
    """The bytes after a snapshot's archive: its checksum, then zeros that look like a tar's end."""
    return (_CHECKSUM_LABEL + sha256.encode()).ljust(_ENDING_SIZE, b"\0")


def require_whole_snapshot(path: Path) -> None:
    """Check the checksum, since plain tar has none. Snapshots of earlier releases lack it too."""
    size = max(0, path.stat().st_size - _ENDING_SIZE)
    digest = hashlib.sha256()
    for piece in pieces_of(str(path), PLAIN, size):
        digest.update(piece)
    with open(path, "rb") as file:
        file.seek(size)
        ending = file.read()
    if ending.startswith(_CHECKSUM_LABEL) and ending != snapshot_ending(digest.hexdigest()):
        raise Failure(Cause.CHECKSUM, f"the checkout's snapshot {path} is damaged")


def _pieces(checkout: Checkout, files: Mapping[str, str]) -> Iterator[bytes]:
    for name, entry in sorted(files.items()):
        if entry == PLACEHOLDER_ENTRY:
            yield _member_with(name, OMITTED_FILE_TEXT)
            continue
        try:
            yield from _member(checkout, name, entry)
        except (FileNotFoundError, NotADirectoryError):
            raise _changed(checkout, name) from None
    yield from _history(checkout)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member_with(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.GNU_FORMAT) + content + bytes(-header.size % tarfile.BLOCKSIZE)


def _history(checkout: Checkout) -> Iterator[bytes]:
    """The members of .git, for a project whose build asks git."""
    repository = checkout.git and Repository.around(Path(checkout.path))
    if not checkout.git or not repository:
        return
    with tempfile.TemporaryDirectory(prefix="fatsqsh-history-") as top:
        repository.copy_history(checkout.git, Path(top, ".git"))
        for path in sorted(Path(top).rglob("*")):
            header = tarfile.TarInfo(str(path.relative_to(top)))
            if path.is_dir():
                header.type = tarfile.DIRTYPE
                header.mode = 0o755
                yield header.tobuf(tarfile.GNU_FORMAT)
                continue
            header.size = path.stat().st_size
            yield header.tobuf(tarfile.GNU_FORMAT)
            yield from pieces_of(str(path), PLAIN, header.size)
            yield bytes(-header.size % tarfile.BLOCKSIZE)


def _member(checkout: Checkout, name: str, entry: str) -> Iterator[bytes]:
    path = f"{checkout.path}/{name}"
    kind, _, expected = entry.partition(" ")
    status = os.lstat(path)
    if kind not in (kind_of(status), exact_kind_of(status)):
        raise _changed(checkout, name)
    size = checkout.sizes.get(name, status.st_size)
    blob = blob_hash(size)
    header = tarfile.TarInfo(name)
    header.mode = stat.S_IMODE(int(kind, 8))
    if stat.S_ISDIR(status.st_mode):
        header.type = tarfile.DIRTYPE
        yield header.tobuf(tarfile.GNU_FORMAT)
    elif kind == LINK:
        header.type = tarfile.SYMTYPE
        header.linkname = os.readlink(path)
        blob.update(os.fsencode(header.linkname))
        yield header.tobuf(tarfile.GNU_FORMAT)
    else:
        header.size = size
        yield header.tobuf(tarfile.GNU_FORMAT)
        for piece in pieces_of(path, kind, size):
            blob.update(piece)
            yield piece
        yield bytes(-size % tarfile.BLOCKSIZE)
    if expected not in (blob.hexdigest(), NOT_READ):
        raise _changed(checkout, name)


def _changed(checkout: Checkout, name: str) -> Failure:
    return Failure(
        Cause.CHANGED,
        f"{name} in {checkout} changed during the call; call or submit again "
        "(if nothing wrote to it, git's index is wrong about it: `touch` it)",
    )
