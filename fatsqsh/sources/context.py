"""Scans a Dockerfile's context: only the files that its instructions name, with their modes."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from fatsqsh.container.root_files import Member, copy_members
from fatsqsh.core import tasks
from fatsqsh.core.constants import decode_text
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import read_small_file
from fatsqsh.core.request import Checkout, Settings, digest
from fatsqsh.plan.dockerfile.selection import Selection
from fatsqsh.plan.dockerfile.steps import Paths
from fatsqsh.sources.git import Repository
from fatsqsh.sources.scan import (
    FOR_OTHERS,
    NOT_READ,
    cache_and_work_dirs,
    content_of,
    entry_of,
    exact_kind_of,
    too_large,
)

_JOB_OUTPUT = "**/slurm-[0-9]*.out"  # see scan.JOB_OUTPUT
_GIT_OBJECT = re.compile(r"(^|/)\.git/(.+/)?objects/(.+/)?(pack-)?[0-9a-f]{38,}(\.pack)?$")
_WORTH_ASKING_GIT = 100  # files. Fewer are read in less time than git takes


class ContextScan:
    def __init__(self, top: str, dockerfile: str, settings: Settings) -> None:
        self._top = top
        self._dockerfile = dockerfile
        self._settings = settings
        self._files: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._seen = 0  # in the current search
        self._own_directories = cache_and_work_dirs(top, settings)
        self._ignored = [*self._ignore_lines(), _JOB_OUTPUT]
        self._ignored += map(glob.escape, self._own_directories)

    def add(self, paths: Paths) -> str:
        """A short hash of these files. Raises ValueError if one is missing."""
        self._seen = 0
        try:
            names = Selection(self._top, paths, self._ignored, self._count).needed
            self._read(names - self._files.keys())
        except OSError as error:
            problem = f"cannot read {error.filename}: {error.strerror}"
            raise ValueError(f"{problem}; make it readable, or put it in .dockerignore") from None
        return digest({name: self._files[name] for name in names})[:8]

    def checkout(self) -> Checkout:
        private_files = [name for name, entry in self._files.items() if _is_private(entry)]
        if not os.stat(self._dockerfile).st_mode & FOR_OTHERS:  # a umask has made all files so
            private_files = []
        content = content_of(self._files)
        return Checkout(self._top, content, self._files, self._sizes, sorted(private_files))

    def _ignore_lines(self) -> list[str]:
        for path in (f"{self._dockerfile}.dockerignore", f"{self._top}/.dockerignore"):
            try:
                lines = decode_text(read_small_file(path)).splitlines()
                Selection(self._top, Paths(()), lines)
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                raise UsageError(f"cannot read {path}: {error}") from None
            return lines
        return []

    def _count(self) -> None:
        tasks.checkpoint()
        self._seen += 1
        if self._seen > self._settings.max_members:
            raise too_large(self._top, f"{self._settings.max_members} files", "--max-members")

    def _read(self, names: set[str]) -> None:
        statuses = {name: os.lstat(f"{self._top}/{name}") for name in names}
        for name, status in statuses.items():
            if exact_kind_of(status) is None:
                raise ValueError(f"{name} is neither a file nor a directory")
            if not stat.S_ISDIR(status.st_mode):
                self._sizes[name] = status.st_size
                self._size += status.st_size
        limit = self._settings.max_unpacked_size
        if self._size > limit:
            raise too_large(self._top, f"{limit} bytes", "--max-unpacked-size")
        known = self._known_to_git if len(names) > _WORTH_ASKING_GIT else {}
        for name, status in statuses.items():
            if name in known and not stat.S_ISDIR(status.st_mode):
                self._files[name] = f"{exact_kind_of(status)} {known[name].partition(' ')[2]}"
            else:
                self._files[name] = exact_entry_of(self._top, name)

    @tasks.lazy_property
    def _known_to_git(self) -> Mapping[str, str]:
        repository = Repository.around(Path(self._top))
        return repository.list_files(self._own_directories).known if repository else {}


def exact_entry_of(top: str, name: str) -> str:
    """As in `Checkout.files`, but with the whole mode, and for a directory too."""
    path = Path(top, name)
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode) or _GIT_OBJECT.search(name):  # its name is a hash already
        return f"{exact_kind_of(status)} {NOT_READ}"
    return f"{exact_kind_of(status)} {entry_of(path).partition(' ')[2]}"


def _is_private(entry: str) -> bool:
    mode = int(entry.partition(" ")[0], 8)
    return not stat.S_ISLNK(mode) and not mode & FOR_OTHERS


def extract(top: str, paths: Paths, directory: str) -> str:
    """Copy what `paths` need of a stage to the same places in `directory`. Returns their hash."""
    names = sorted(Selection(top, paths).needed)
    os.mkdir(directory)
    copy_members([Member(f"{top}/{name}", name) for name in names], directory)
    return digest({name: exact_entry_of(directory, name) for name in names})
