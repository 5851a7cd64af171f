"""Stores a commit's changes as their difference from an earlier commit's.

A commit that is worth sharing is stored whole as a layer, with a list of its files. A later commit
on the same layers then stores only what differs, with whiteouts for what went. Such an entry is an
ordinary one that lies on one more layer.
"""

from __future__ import annotations

import functools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import astuple

from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.bake.tree_difference import (
    CannotDiffer,
    File,
    FileList,
    changed_sources,
    list_files,
    shared_bytes,
    total_bytes,
    write_difference,
)
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.directory import read_json, replace_file
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import WHOLE_COMMIT, recent_layers
from fatsqsh.cache.layout import Area
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.core import report
from fatsqsh.core.files import unique
from fatsqsh.core.manifest import LowerImage, Stamp
from fatsqsh.core.request import digest
from fatsqsh.core.units import show_size
from fatsqsh.squashfs.reader import has_path_in

_SMALLEST_SHARED = 1 << 18  # bytes. A smaller commit is not worth one more mount


class Split(NamedTuple):
    top: Path  # the directory to pack as the entry itself
    below: list[LowerImage]  # the stack, and then any whole commit that `top` is a difference from


class CommitLayers:
    """The whole commits that lie on one stack."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._cache = stack.cache
        self._name_prefix = WHOLE_COMMIT + digest([astuple(one) for one in stack.lower_images()])
        self._digest = functools.cache(digest)  # the commits' lists have mostly the same names

    def latest(self) -> Path | None:
        """One whose bytecode a build may take for the files that are the same."""
        for entry in self._recent():
            if layer := self._use(entry):
                return layer.entry.path
        return None

    def split(self, changes: Path, claim: Claim) -> Split:
        if self._stack.runner.request.settings.is_private:  # no later commit will share it
            return self._split(changes)
        try:
            with report.step("compare"):
                files = list_files(changes)
        except OSError:  # a step has left a file that not even its owner can read
            return self._split(changes)
        if total_bytes(files) < _SMALLEST_SHARED:
            return self._split(changes)
        if split := self._on_nearest(changes, files):
            return split
        whole = self._store_whole(changes, files, claim)
        # The entry itself is then the commit's difference from itself: an image without files.
        return self._split(self._difference(changes, files, files), whole)

    def _split(self, top: Path, whole: Layer | None = None) -> Split:
        return Split(top, [*self._stack.lower_images(), *(whole.lower_images if whole else ())])

    def _recent(self) -> list[Entry]:
        if self._stack.runner.request.settings.refresh:
            return []
        return recent_layers(self._cache, self._name_prefix)

    def _use(self, entry: Entry) -> Layer | None:
        marked = use(self._cache, self._cache.layer(entry.path.stem))
        layer = marked and Layer("commit", marked, reused=True)
        return layer if layer and self._stack.may_hold(layer) else None

    def _on_nearest(self, changes: Path, files: FileList) -> Split | None:
        """Many branches build side by side, so the nearest commit need not be the latest."""
        shares = [(shared_bytes(files, self._on_offer(one, files)), one) for one in self._recent()]
        for shared, entry in sorted(shares, key=lambda share: -share[0]):
            if shared < total_bytes(files) / 2:
                break
            if layer := self._use(entry):
                with suppress(CannotDiffer, OSError):
                    top = self._difference(changes, files, self._on_offer(entry, files))
                    report.note(f"an earlier commit has {show_size(shared)} of this one's files")
                    for path in (self._list_path(entry), self._changes_path(entry)):
                        with suppress(OSError):  # prune goes by the file's time
                            os.utime(path)
                    return self._split(top, layer)
        return None

    def _difference(self, changes: Path, files: FileList, earlier: FileList) -> Path:
        top = self._stack.runner.work / f"difference-{unique()}"
        with has_path_in(self._stack.images) as is_below:
            write_difference(changes, files, earlier, is_below, top)
        return top

    def _store_whole(self, changes: Path, files: FileList, claim: Claim) -> Layer:
        slot = self._cache.new_layer(digest(unique()), self._name_prefix)
        with staging(claim) as staged:
            staged.require_ours()
            with staged.syncing():
                with report.step("pack"):
                    self._stack.pack(changes, staged.path)
                with report.step("checksum"):
                    checksum = staged.hash_packed()
            staged.seal(slot, Stamp(), checksum)
            entry = publish(staged, slot)
        with suppress(OSError):  # without its list, the layer serves only this commit
            replace_file(self._cache, self._list_path(entry), json.dumps(files).encode())
        return Layer("commit", entry, reused=False)

    def _list_path(self, entry: Entry) -> Path:
        return self._cache.record(Area.FILE_LISTS, digest(["files", entry.id]))

    def _changes_path(self, entry: Entry) -> Path:
        """The digests of the names that later commits have changed. The names may be private."""
        return self._cache.record(Area.FILE_LISTS, digest(["changed files", entry.id]))

    def _on_offer(self, entry: Entry, files: FileList) -> FileList:
        """The whole commit's list, in which a source matches nothing once a commit has changed it.

        A commit that undoes the change must store the file again. With the whole commit's time, it
        would be older than what `ninja` has made from the changed file in the meantime.
        """
        earlier = self._files_of(entry)
        known = read_json(self._changes_path(entry))
        changed = known | {self._digest(name): True for name in changed_sources(files, earlier)}
        if changed != known:
            with suppress(OSError):
                replace_file(self._cache, self._changes_path(entry), json.dumps(changed).encode())
        return {
            name: file._replace(signature="") if self._digest(name) in changed else file
            for name, file in earlier.items()
        }

    def _files_of(self, entry: Entry) -> FileList:
        try:
            return {name: File(*row) for name, row in read_json(self._list_path(entry)).items()}
        except TypeError:
            return {}
