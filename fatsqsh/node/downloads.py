"""What pip and uv have downloaded for a project, kept on a builder's node for its next build."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import PIP_DOWNLOADS, UV_DOWNLOADS
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import gid_on_host, names_in, remove, remove_tree
from fatsqsh.core.request import Settings, digest
from fatsqsh.core.units import DAY, GIB
from fatsqsh.node.directory import Busy, NodeCache, try_lock
from fatsqsh.node.items import Item

# The rest of uv's cache has what it learnt of an image's Python, and the wheels that it compiled
# there. The next build may have another image.
_DOWNLOADED_BY_UV = ("wheels-v", "archive-v")
_AMPLE = 50 * GIB  # for the downloads of any one step
_LONGEST_HEADERS = 8192  # bytes


@contextmanager
def kept_downloads(settings: Settings, project: str, work: Path) -> Iterator[Path | None]:
    """A directory for one step's installer, or None if the node cache cannot give one now.

    Each project has its own, since a source package that is being built can write there.
    """
    # No installer forgets an old version by itself, so each week starts afresh.
    name = f"downloads-{digest([project, gid_on_host(), time.time() // (7 * DAY)])}"
    late = Failure(Cause.TIMEOUT, "the node cache did not answer")
    with ExitStack() as locks:

        def open_item() -> tuple[NodeCache, Item]:
            node = NodeCache.of(settings)
            # The size is not known beforehand, and a build must not fail for the node cache's sake.
            is_other_disk = node.top.stat().st_dev != work.stat().st_dev
            node.require_free(min(_AMPLE, shutil.disk_usage(work).free) if is_other_disk else 0, 0)
            return node, _opened(node, name, settings.refresh, locks)

        opened = None
        with suppress(Busy, Failure, OSError):
            opened = tasks.within(settings.cache_timeout, late, open_item)
        if opened is None:
            yield None
            return
        try:
            yield opened[1].files
        finally:
            _keep(*opened)


def _opened(node: NodeCache, name: str, is_refresh: bool, locks: ExitStack) -> Item:
    """uv would install a package without the files that a cleaner has taken from its cache."""
    for item in node.items(name):
        if item.is_sealed and try_lock(item, locks, is_exclusive=True):
            if item.is_whole() and not is_refresh:
                item.unseal()
                return item
            item.remove()
    item = locks.enter_context(node.filling(name, 0))
    remove_tree(item.files)
    for directory in (*PIP_DOWNLOADS, UV_DOWNLOADS):
        (item.files / directory).mkdir(parents=True)
    return item


def _keep(node: NodeCache, item: Item) -> None:
    try:
        if any(path.is_symlink() for path in item.files.iterdir()):
            raise OSError("a step has put a link among them")
        for directory in PIP_DOWNLOADS:
            _drop_what_pip_would_not_ask_about(item.files / directory)
        for name in names_in(item.files / UV_DOWNLOADS):
            if not name.startswith(_DOWNLOADED_BY_UV):
                remove(item.files / UV_DOWNLOADS / name)
                remove_tree(item.files / UV_DOWNLOADS / name)
        item = node.resized(item, _size_on_disk(item.files), is_written=True)
        item.seal(item.change_times(), outlasts_boot=False)
    except (Failure, OSError) as error:
        item.remove()
        report.note(f"not keeping the installer's downloads: {error}")


def _drop_what_pip_would_not_ask_about(directory: Path) -> None:
    """pip trusts a file for as long as its server has said, even if it is replaced meanwhile.

    So a file stays only if the server has called it immutable, or has set no such time.
    """
    for parent, _, names in os.walk(directory):
        for entry in (Path(parent, name) for name in names if "." not in name):
            headers = b"" if entry.is_symlink() else _end_of(entry).lower()
            is_asked_about = b"etag" in headers and not re.search(b"max-age|expires", headers)
            if not (is_asked_about or b"immutable" in headers):
                remove(entry)
                remove(entry.with_suffix(".body"))


def _end_of(entry: Path) -> bytes:
    """An entry of pip's cache has the server's headers after any contents."""
    with open(entry, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_HEADERS))
        return file.read().partition(b"\xa7headers")[2]  # the name, as MessagePack spells it


def _size_on_disk(top: Path) -> int:
    return sum(
        os.lstat(f"{directory}/{name}").st_blocks * 512
        for directory, subdirectories, files in os.walk(top)
        for name in (*subdirectories, *files)
    )
