"""Which files an installed package owns, by its RECORD, and taking them away."""

from __future__ import annotations

import csv
import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable

from fatsqsh.guest.installing.packages import Distribution

_HASH_OF_NOTHING = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"


def owned_files(distribution: Distribution, root: str = "") -> set[str]:
    """As absolute paths within `root`. Raises FileNotFoundError if it has no RECORD."""
    site = os.path.realpath(str(distribution.path.parent)[len(root) :])
    return {os.path.normpath(os.path.join(site, row[0])) for row in _rows(distribution)}


def remove_files(files: Iterable[str], is_kept: Callable[[Path], bool]) -> None:
    """With their bytecode, and the directories that are then empty unless `is_kept`."""
    directories: set[Path] = set()
    for path in map(Path, files):
        path.unlink(missing_ok=True)
        directories.update(path.parents)
        if path.suffix == ".py":
            cache = path.with_name("__pycache__")
            directories.add(cache)
            for bytecode in cache.glob(f"{glob.escape(path.stem)}.*.pyc"):
                bytecode.unlink()
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):  # it is not empty
            if not is_kept(directory):
                directory.rmdir()


def set_requested(distribution: Distribution, is_requested: bool) -> None:
    """pip marks the packages that a line names with an empty file, which RECORD lists."""
    marker = distribution.path / "REQUESTED"
    if marker.exists() == is_requested:
        return
    name = f"{distribution.path.name}/{marker.name}"
    rows = [row for row in _rows(distribution) if row[0] != name]
    if is_requested:
        marker.touch()
        rows.append([name, _HASH_OF_NOTHING, "0"])
    else:
        marker.unlink()
    with open(distribution.path / "RECORD", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(sorted(rows))


def _rows(distribution: Distribution) -> list[list[str]]:
    with open(distribution.path / "RECORD", encoding="utf-8", newline="") as file:
        return [row for row in csv.reader(file) if row]
