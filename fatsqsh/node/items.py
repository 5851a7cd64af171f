"""One item of the node cache: a directory that is being filled, or is sealed and may be used.

    NAME.BYTES.UNIQUE/
        files/       the unpacked image, or the downloads
        seal.json    written last and removed first

An `flock` on the directory says who has it: a shared one for each user of the files, an exclusive
one for whoever fills or removes it. The kernel drops a lock with its holder, so none goes stale.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.directory import read_json
from fatsqsh.core import process
from fatsqsh.core.causes import Cause
from fatsqsh.core.files import boot_id, names_in, remove, remove_tree
from fatsqsh.core.records import Record, from_json, to_json

_NAME = re.compile(r"(?P<name>[a-z0-9-]+)\.(?P<size>[0-9]{1,18})\.[0-9a-f]+")


class _Seal(Record):
    # A cleaner such as tmpwatch may remove any file. That changes its directory's change time.
    change_times: Mapping[str, int]
    # Files that were not synced may be empty after a crash, and so are good for one boot only.
    only_in_boot: str | None


class Item(NamedTuple):
    path: Path
    name: str
    size: int  # in bytes. It is in the directory's name, where other users can count it

    @property
    def files(self) -> Path:
        return self.path / "files"

    @property
    def is_sealed(self) -> bool:
        return self._seal.exists()

    @property
    def _seal(self) -> Path:
        return self.path / "seal.json"

    def lock(self, is_exclusive: bool) -> int | None:
        """A descriptor that holds the lock. None if another is in the way, or the item is gone."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None
        kind = fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def change_times(self) -> dict[str, int]:
        """Of each directory in `files` that its owner may list, by its relative path."""
        return {
            os.path.relpath(directory, self.files): os.lstat(directory).st_ctime_ns
            for directory, _, _ in os.walk(self.files)
        }

    def seal(self, change_times: Mapping[str, int], outlasts_boot: bool) -> None:
        if outlasts_boot:
            process.run(["sync", "--file-system", self.path], Cause.FILESYSTEM, "sync")
        seal = _Seal(change_times, None if outlasts_boot else boot_id())
        unfinished = self._seal.with_suffix(".tmp")
        unfinished.write_text(json.dumps(to_json(seal)))
        unfinished.rename(self._seal)

    def is_whole(self) -> bool:
        """Whether it is sealed, and no file has come or gone since. The caller holds a lock."""
        seal = from_json(_Seal, read_json(self._seal))
        if seal is None or seal.only_in_boot not in (None, boot_id()):
            return False
        top = str(self.files)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            times = seal.change_times.items()
            return all(os.lstat(f"{top}/{name}").st_ctime_ns == time for name, time in times)
        return False

    def unseal(self) -> None:
        remove(self._seal)

    def remove(self) -> None:
        self.unseal()
        remove_tree(self.path)


def items_in(directory: Path) -> list[Item]:
    matches = filter(None, map(_NAME.fullmatch, names_in(directory)))
    return [Item(directory / match[0], match["name"], int(match["size"])) for match in matches]
