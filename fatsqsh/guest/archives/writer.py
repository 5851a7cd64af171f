"""Writes members into a directory, and never outside it.

A link may lead anywhere, because none is ever followed: the writer enters only directories that
it made itself. Modes are those that tar gives an ordinary user, who can also read and write all.
"""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Callable, Iterable

from fatsqsh.guest.archives.member import Kind, Member, Piece

# Much of Python's library recurses once or twice for each level, and gives up at 1,000 calls.
MAX_DEPTH = 256
# Linux allows a path 4,095 bytes, and the tree has to fit under the work directory and source-dir.
MAX_PATH_BYTES = 3072
_MAX_NAME_BYTES = 255
_MAX_TARGET_BYTES = 4095
_LATEST_TIME = 0xFFFFFFFF  # that squashfs can hold

_FINDER_FILES = re.compile(r"(^|/)(\.DS_Store$|__MACOSX(/|$))")
_APPLE_DOUBLE_MAGIC = b"\x00\x05\x16\x07"


class TreeWriter:
    def __init__(self, root: Path, tick: Callable[[], None]) -> None:
        self.root = str(root)
        self.tick = tick
        # Those that were made here. One that is only implied by a name has no member.
        self.directories: dict[str, Member | None] = {"": None}
        self.left_out: set[str] = set()

    def add(self, member: Member) -> None:
        """A later member replaces an earlier one of the same name."""
        name = _relative(member.name, member)
        # An ordinary user cannot make a device, and a container could not open it.
        if member.kind is Kind.DEVICE or _FINDER_FILES.search(name):
            self.left_out.add(name)
            return
        self._make_parents(name, member)
        if member.kind is Kind.DIRECTORY:
            self._add_directory(name, member)
        elif member.kind is Kind.HARD_LINK:
            self._add_hard_link(name, member)
        elif member.kind is Kind.SYMLINK:
            self._add_symlink(name, member)
        elif member.kind is Kind.FIFO:
            os.mkfifo(self._vacate(name, member))
            self._set_attributes(name, member)
        else:
            self._add_file(name, member)

    def finish(self) -> None:
        """Directories get their times last, since each new entry changes them."""
        for name, member in self.directories.items():
            if name and member:
                self._set_attributes(name, member)

    def _path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def _make_parents(self, name: str, member: Member) -> None:
        missing = []
        parent = os.path.dirname(name)
        while parent not in self.directories:
            missing.append(parent)
            parent = os.path.dirname(parent)
        for parent in reversed(missing):
            path = self._path(parent)
            if os.path.lexists(path):
                raise member.refusal(f"lies behind {parent!r}, which is a link or a file")
            os.mkdir(path)
            os.chmod(path, 0o755)
            self.directories[parent] = None

    def _vacate(self, name: str, member: Member) -> str:
        """Remove what has this name, and return its path."""
        path = self._path(name)
        if name in self.directories:
            if not name or os.listdir(path):
                raise member.refusal("would replace a directory that is not empty")
            os.rmdir(path)
            del self.directories[name]
        elif os.path.lexists(path):
            os.unlink(path)
        return path

    def _add_directory(self, name: str, member: Member) -> None:
        if name not in self.directories:
            os.mkdir(self._vacate(name, member))
        self.directories[name] = member

    def _add_symlink(self, name: str, member: Member) -> None:
        if not 0 < len(os.fsencode(member.target)) <= _MAX_TARGET_BYTES:
            raise member.refusal("is a link whose target is empty or too long")
        os.symlink(member.target, self._vacate(name, member))
        self._set_attributes(name, member)

    def _add_hard_link(self, name: str, member: Member) -> None:
        target = _relative(member.target, member)
        source = self._path(target)
        exists = os.path.dirname(target) in self.directories and os.path.lexists(source)
        if not exists and target in self.left_out:
            return
        if target == name and exists:  # how tar stores a file that it was given twice
            return
        if not exists or target in self.directories:
            raise member.refusal("is a hard link to something other than an earlier file")
        os.link(source, self._vacate(name, member), follow_symlinks=False)

    def _add_file(self, name: str, member: Member) -> None:
        pieces = iter(member.pieces)
        first = next(pieces, Piece(0, b""))
        # macOS keeps the extended attributes of `app.whl` in `._app.whl`, which is no wheel.
        if os.path.basename(name).startswith("._") and first.data.startswith(_APPLE_DOUBLE_MAGIC):
            self.left_out.add(name)
            return
        self._write(self._vacate(name, member), itertools.chain([first], pieces), member.size)
        self._set_attributes(name, member)

    def _write(self, path: str, pieces: Iterable[Piece], size: int) -> None:
        with open(path, "xb") as file:
            for piece in pieces:
                self.tick()
                file.seek(piece.offset)
                file.write(piece.data)
            if file.tell() != size:  # it ends in a hole
                file.truncate(size)

    def _set_attributes(self, name: str, member: Member) -> None:
        path = self._path(name)
        if member.kind is Kind.DIRECTORY:
            os.chmod(path, member.mode & 0o755 | 0o700)
        elif member.kind is not Kind.SYMLINK:
            os.chmod(path, member.mode & 0o755 | 0o600)
        time = int(min(max(member.mtime, 0), _LATEST_TIME))
        os.utime(path, (time, time), follow_symlinks=False)


def _relative(path: str, member: Member) -> str:
    """As in GNU tar, an absolute name starts at the top of the tree, and `..` is an error."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise member.refusal("has `..` in its path, which could lead outside its directory")
    if len(parts) > MAX_DEPTH:
        raise member.refusal(f"is nested more than {MAX_DEPTH} levels deep")
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in parts):
        raise member.refusal(f"has a name of more than {_MAX_NAME_BYTES} bytes")
    name = "/".join(parts)
    if len(os.fsencode(name)) > MAX_PATH_BYTES:
        raise member.refusal(f"has a path of more than {MAX_PATH_BYTES} bytes")
    return name
