"""Searches what a build is about to publish for the values of the recipe's secrets."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.masking import LOGIN_IN_URL, MASK, secret_of_login, spellings_of
from fatsqsh.core.passed_variables import PATHS_AND_INDEXES

# A shorter value would be found by chance in files that have nothing to do with it.
SHORTEST_VALUE = 8
READ_SIZE = 1 << 18  # small enough to stay in the CPU cache while each spelling is searched


class LeakSearch:
    def __init__(self, names: Sequence[str], variables: Mapping[str, str]) -> None:
        self._variable_of: dict[bytes, str] = {}  # each spelling of a secret -> its variable
        for name in names:
            for value in _secret_parts(name, variables.get(name, "")):
                self._add(name, value)

    def require_clean(self, top: Path, written_since: int = 0) -> None:
        """Raise a failure if a secret lies under `top`.

        A file whose change time, in nanoseconds, is before `written_since` is not read.
        """
        if not self._variable_of:
            return
        with report.step("search for secrets"):
            directories = [os.fsencode(top)]  # the loop appends subdirectories
            with _modes_restored() as mode_changes:
                for directory in directories:
                    mode_changes.allow(directory, os.R_OK | os.X_OK)
                    for entry in list(os.scandir(directory)):
                        self._search_entry(entry, top, written_since, mode_changes)
                        if entry.is_dir(follow_symlinks=False):
                            directories.append(entry.path)

    def _add(self, name: str, value: str) -> None:
        if len(value) < SHORTEST_VALUE:
            report.note(
                f"not searching the image for the secret {name}: "
                f"it is shorter than {SHORTEST_VALUE} characters"
            )
            return
        for spelling in sorted(map(os.fsencode, spellings_of(value)), key=len):
            if not any(known in spelling for known in self._variable_of):
                self._variable_of[spelling] = name

    def _search_entry(
        self, entry: os.DirEntry[bytes], top: Path, written_since: int, mode_changes: _ModeChanges
    ) -> None:
        tasks.checkpoint()
        path = b"/" + entry.path[len(os.fsencode(top)) + 1 :]
        self._search(path, "the name of ", path)
        status = entry.stat(follow_symlinks=False)
        if status.st_ctime_ns < written_since:
            return
        if stat.S_ISLNK(status.st_mode):
            self._search(os.readlink(entry.path), "the target of ", path)
        elif stat.S_ISREG(status.st_mode):
            mode_changes.allow(entry.path, os.R_OK)
            for piece in _overlapping_pieces(entry.path, max(map(len, self._variable_of))):
                self._search(piece, "", path)

    def _search(self, data: bytes, part: str, path: bytes) -> None:
        for spelling, name in self._variable_of.items():
            if spelling in data:
                raise Failure(
                    Cause.SECRET,
                    f"{part}{self._shown(path)} holds the value of the secret {name}, "
                    "so it is not published; keep it out, or remove it in the step that writes it",
                )

    def _shown(self, path: bytes) -> str:
        for spelling in self._variable_of:
            path = path.replace(spelling, MASK.encode())
        return path.decode(errors="replace")


class _ModeChanges:
    """Makes files readable for the search. A step runs as root, so it can leave unreadable ones."""

    def __init__(self) -> None:
        self.modes: list[tuple[bytes, int]] = []

    def allow(self, path: bytes, access: int) -> None:
        if not os.access(path, access):
            mode = stat.S_IMODE(os.lstat(path).st_mode)
            self.modes.append((path, mode))
            os.chmod(path, mode | stat.S_IRUSR | stat.S_IXUSR)


@contextmanager
def _modes_restored() -> Iterator[_ModeChanges]:
    mode_changes = _ModeChanges()
    try:
        yield mode_changes
    finally:
        # Innermost first, since a directory's restored mode may block access to its contents.
        for path, mode in reversed(mode_changes.modes):
            os.chmod(path, mode)


def _overlapping_pieces(path: bytes, overlap: int) -> Iterator[bytes]:
    end_of_last = b""
    with open(path, "rb", buffering=0) as file:
        while data := file.read(READ_SIZE):
            tasks.checkpoint()
            piece = end_of_last + data
            yield piece
            end_of_last = piece[-overlap:]


def _secret_parts(name: str, value: str) -> Iterator[str]:
    """The value, and the password or token of each URL in it."""
    for login in LOGIN_IN_URL.findall(value):
        yield unquote(secret_of_login(login))
    if value.strip() and name not in PATHS_AND_INDEXES:
        yield value.strip()


def file_system_time(directory: Path) -> int:
    """The ctime that a file written in `directory` now would get, by the file server's clock."""
    os.utime(directory)
    return directory.stat().st_ctime_ns
