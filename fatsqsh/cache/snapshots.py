"""Snapshots of checkouts, for the builders and jobs that start after the call has ended."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from fatsqsh.cache.directory import Cache, read_json, replace_file, time_limited
from fatsqsh.cache.entry import file_id
from fatsqsh.cache.layout import Area
from fatsqsh.cache.marks import lease_to_this_job, mark
from fatsqsh.core.files import modified, remove
from fatsqsh.core.request import digest
from fatsqsh.portable.constants import WHOLE_SNAPSHOT_SUFFIX
from fatsqsh.portable.errors import InstallError

# A tar archive ends with two empty blocks. A truncated one is unlikely to.
_END = bytes(1024)
_MOST_COMPARED = 20


@time_limited
def find(cache: Cache, name: str) -> Path | None:
    """The snapshot of that name, safe from prune for the next hour and for this job."""
    slot = cache.snapshot(name)
    if not slot.path.is_file():
        return None
    mark(cache, slot.name)
    lease_to_this_job(cache, slot.name)
    try:
        with open(slot.path, "rb") as file:
            file.seek(-len(_END), os.SEEK_END)
            is_whole = file.read() == _END
    except OSError:
        return None
    if not is_whole:
        return None
    return slot.path


def store(cache: Cache, name: str, batches: Iterable[bytes]) -> None:
    """Write a snapshot. No lock is needed, since callers with one name write the same files.

    A large snapshot may take long, so the cache's time-out applies to each write separately.
    """
    slot = cache.snapshot(name)
    temporary = cache.with_timeout(lambda: cache.temporary("file"))

    def append(batch: bytes) -> None:
        with open(temporary, "ab") as file:
            file.write(batch)
            file.flush()
            os.fsync(file.fileno())

    def publish() -> None:
        mark(cache, slot.name)
        cache.with_parent(slot.path, lambda: os.rename(temporary, slot.path))

    cache.with_timeout(lambda: os.close(cache.open(temporary)))
    try:
        for batch in batches:
            cache.with_timeout(partial(append, batch))
        cache.with_timeout(publish)
    finally:
        cache.with_timeout(lambda: remove(temporary))


def name_of_difference(name: str) -> str:
    """Releases that know only whole snapshots do not look under this name."""
    return f"{name.partition('-')[0]}-{digest(['difference', name])}"


@time_limited
def find_difference(cache: Cache, name: str) -> Path | None:
    """The snapshot `name` where it is stored as a difference, with the whole one beside it."""
    path = find(cache, name_of_difference(name))
    return path if path and len(files_of(path)) == 2 else None


def files_of(snapshot: Path) -> list[Path]:
    """The snapshot, and then the whole one that it differs from, if it is a difference."""
    whole = snapshot.with_suffix(WHOLE_SNAPSHOT_SUFFIX)
    return [snapshot, whole] if whole.is_file() else [snapshot]


def remember_files(cache: Cache, name: str, files: Mapping[str, str]) -> None:
    """Let later snapshots be stored as their difference from this whole one."""
    with suppress(OSError):
        status = cache.snapshot(name).path.stat()
        replace_file(cache, _list_path(cache, status), json.dumps(files).encode())


def link_nearest(cache: Cache, name: str, files: Mapping[str, str]) -> Mapping[str, str] | None:
    """Link the whole snapshot that shares most of `files` beside the snapshot `name`.

    Returns the files of that one, or None if none shares half. A hard link needs no bookkeeping:
    the whole snapshot lasts for as long as any difference from it does.
    """
    from fatsqsh.portable.unpack import require_whole_snapshot  # no hit needs it

    lists = {}
    for path in sorted(cache.area(Area.SNAPSHOTS).glob("*.tar"), key=modified, reverse=True):
        with suppress(OSError):
            status = path.stat()
            earlier = read_json(_list_path(cache, status))
            if earlier and cache.is_as_readable([path]):
                lists[path] = earlier
        if len(lists) == _MOST_COMPARED:
            break
    shares = {path: sum(map(lists[path].items().__contains__, files.items())) for path in lists}
    link = cache.snapshot(name).path.with_suffix(WHOLE_SNAPSHOT_SUFFIX)
    if not link.exists():
        remove(cache.snapshot(name).path)  # it has lost its whole one, and would not fit another
    for path in sorted(lists, key=lambda path: -shares[path]):
        if shares[path] < len(files) / 2:
            break
        with suppress(OSError, InstallError):
            require_whole_snapshot(path)
            mark(cache, cache.snapshot(path.stem).name)
            mark(cache, cache.snapshot(name).name)
            os.utime(_list_path(cache, path.stat()))
            os.link(path, link)  # it fails where another caller is storing the same snapshot
            return lists[path]
    return None


def _list_path(cache: Cache, snapshot: os.stat_result) -> Path:
    """It lies among the checksums, so that every release prunes it."""
    return cache.record(Area.FILE_LISTS, digest(["files", file_id(snapshot)]))
