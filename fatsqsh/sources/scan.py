"""Finds out what a checkout holds: the names, contents and run bits of its files."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from fatsqsh.model.checkout import EXECUTABLE, LINK, PLAIN, Checkout
from fatsqsh.model.request import Settings
from fatsqsh.sources.git import Repository
from fatsqsh.support import tasks
from fatsqsh.support.errors import UsageError

# sbatch writes a job's output where it was called. If that counted, no job would ever hit.
_JOB_OUTPUT = re.compile(r"slurm-[0-9_]+\.out")
_PIECE = 1 << 20


def scan_checkout(path: str, settings: Settings) -> Checkout:
    scan = _Scan(path, settings)
    try:
        scan.add_directory("")
        scan.read_files()
    except OSError as error:
        advice = "make it readable, or have git ignore it"
        raise UsageError(f"cannot read {error.filename}: {error.strerror}; {advice}") from None
    lines = [f"{scan.files[name]} {name}" for name in sorted(scan.files)]
    content = hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()[:32]
    return Checkout(path, content, scan.files, scan.sizes)


def kind_of(status: os.stat_result) -> str | None:
    """None for what a checkout cannot hold, such as a socket."""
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
        while piece := file.read(min(size, _PIECE)):
            size -= len(piece)
            yield piece


def blob_hash(size: int) -> hashlib._Hash:
    """Fed a file's bytes, it gives the id that git's index has for the same bytes."""
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


class _Scan:
    def __init__(self, top: str, settings: Settings) -> None:
        self.top = top
        self.settings = settings
        self.files: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self._unread: set[str] = set()
        self._is_real: dict[str, bool] = {}
        self._ours = self._own_directories()

    def add_directory(self, prefix: str) -> None:
        """`prefix` is empty or ends with a slash."""
        repository = Repository.around(Path(self.top, prefix))
        if repository is None:
            self._add_every_file(prefix)
            return
        ours = [name.removeprefix(prefix) for name in self._ours if name.startswith(prefix)]
        listing = repository.list_files(left_out=ours)
        self.files.update((prefix + name, entry) for name, entry in listing.known.items())
        self._unread.update(prefix + name for name in listing.unread)
        for name in listing.untracked:
            self._add_untracked(prefix + name)
        self._require_few_enough()
        for name in listing.nested:
            nested = prefix + name
            if not self._is_real_directory(nested):
                continue
            if os.path.exists(f"{self.top}/{nested}/.git"):
                self.add_directory(f"{nested}/")
            else:  # a submodule that was not checked out, or was copied without its repository
                self._add_every_file(f"{nested}/")

    def read_files(self) -> None:
        kinds = {}
        for name in self._unread:
            path = f"{self.top}/{name}"
            if not self._is_real_directory(os.path.dirname(name)) or not os.path.lexists(path):
                continue
            status = os.lstat(path)
            if kind := kind_of(status):
                kinds[name] = kind
                self.sizes[name] = status.st_size
        if sum(self.sizes.values()) > self.settings.max_unpacked_size:
            raise self._too_large(f"{self.settings.max_unpacked_size} bytes", "--max-unpacked-size")
        for name, kind in kinds.items():
            blob = blob_hash(self.sizes[name])
            for piece in pieces_of(f"{self.top}/{name}", kind, self.sizes[name]):
                blob.update(piece)
            self.files[name] = f"{kind} {blob.hexdigest()}"

    def _own_directories(self) -> list[str]:
        """The cache and the scratch space, where they lie in the checkout."""
        names = []
        for directory in filter(None, (self.settings.cache_dir, self.settings.work_dir)):
            real = Path(os.path.realpath(directory))
            if real == Path(self.top):
                raise UsageError(f"{real} cannot be both --source and the cache or --work-dir")
            if real.is_relative_to(self.top):
                names.append(str(real.relative_to(self.top)))
        return names

    def _add_every_file(self, prefix: str) -> None:
        pending = [prefix]
        while pending:
            tasks.checkpoint()
            directory = pending.pop()
            for entry in list(os.scandir(f"{self.top}/{directory}")):
                name = directory + entry.name
                if entry.name == ".git" or name in self._ours:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{name}/")
                else:
                    self._add_untracked(name)
            self._require_few_enough()

    def _add_untracked(self, name: str) -> None:
        if not _JOB_OUTPUT.fullmatch(os.path.basename(name)):
            self._unread.add(name)

    def _is_real_directory(self, name: str) -> bool:
        """git still lists the files of a directory that a link has replaced."""
        if name not in self._is_real:
            path = os.path.normpath(os.path.join(self.top, name))
            self._is_real[name] = os.path.realpath(path) == path and os.path.isdir(path)
        return self._is_real[name]

    def _require_few_enough(self) -> None:
        if len(self.files) + len(self._unread) > self.settings.max_members:
            raise self._too_large(f"{self.settings.max_members} files", "--max-members")

    def _too_large(self, limit: str, option: str) -> UsageError:
        return UsageError(f"{self.top} has more than {limit}; check --source, or see {option}")
