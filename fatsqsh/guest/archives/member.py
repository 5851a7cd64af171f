"""An entry of an archive, whatever the archive's format."""

from __future__ import annotations

from enum import Enum, auto
from typing import Iterable, NamedTuple

from fatsqsh.guest.errors import Cause, InstallError

PIECE_SIZE = 1 << 20


class Kind(Enum):
    FILE = auto()
    DIRECTORY = auto()
    SYMLINK = auto()
    HARD_LINK = auto()
    FIFO = auto()
    DEVICE = auto()


class Piece(NamedTuple):
    """Part of a file. What no piece covers is a hole."""

    offset: int
    data: bytes


class Member(NamedTuple):
    name: str
    kind: Kind
    mode: int
    mtime: float
    size: int
    target: str  # of a link
    pieces: Iterable[Piece]  # can be read once, and only until the next member is

    def refusal(self, why: str) -> InstallError:
        name = self.name
        if len(name) > 200:
            name = name[:200] + "..."
        message = f"the tarball is refused: its member {name!r} {why}; pack it without that"
        return InstallError(Cause.TARBALL, message)
