"""Reads a user's file that may be of any size, or endless like /dev/zero."""

from __future__ import annotations

from pathlib import Path

from fatsqsh.support.errors import UsageError

MAX_TEXT_FILE = 1 << 20  # a recipe, or a file of logins or settings


def read_small_file(path: Path | str) -> bytes:
    """Raises OSError, or a usage error for a file past the limit."""
    with open(path, "rb") as file:
        data = file.read(MAX_TEXT_FILE + 1)
    if len(data) > MAX_TEXT_FILE:
        limit = f"{MAX_TEXT_FILE >> 20} MiB"
        raise UsageError(f"{path} is larger than the limit of {limit}; is it the right file?")
    return data
