"""Which code a checkout has: its git commit, and how it differs from that."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.patches import store_patch
from fatsqsh.core import context
from fatsqsh.core.build_records import Revision
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.request import Checkout, Request, digest
from fatsqsh.core.units import MIB, show_some
from fatsqsh.sources.git import Repository
from fatsqsh.sources.scan import JOB_OUTPUT

_LARGEST_PATCH = 4 * MIB
_UNTRACKED_BYTES = 1 << 18  # in one patch. A live checkout's results must not fill the cache
_MOST_CHANGED = 5000  # files that a manifest lists
_SECONDS_TO_STORE = 2


def revision_of(request: Request) -> Revision | None:
    """Of the files in the request's key. Ask early: the checkout may be edited during a build."""
    checkout = request.checkout
    if request.revision or checkout is None or checkout.files is None:
        return request.revision
    if request.settings.is_private:  # nobody will read its manifest
        return None
    known = _revisions_by_key()
    if request.key not in known:
        known[request.key] = _read(request, checkout, checkout.files)
    return known[request.key]


@context.once_per_call
def _revisions_by_key() -> dict[str, Revision]:
    return {}


def _read(request: Request, checkout: Checkout, files: Mapping[str, str]) -> Revision:
    repository = Repository.around(Path(checkout.path))
    if checkout.is_live:  # its image has none of the code, so there is no patch to keep
        revision = Revision(repository.head() if repository else "")
    else:
        revision = current_revision(request.settings.cache_dir, request.key, checkout.path)
    committed = repository.files_at(revision.commit) if repository and revision.commit else {}
    changed = {name: _short(files.get(name)) for name in _differing(committed, files)}
    return replace(revision, changed=changed if len(changed) <= _MOST_CHANGED else None)


def current_revision(cache_dir: str, key: str, path: str) -> Revision:
    """Of the checkout at `path` as it is now. Its uncommitted changes are kept in the cache."""
    commit = ""
    with suppress(OSError, UsageError, Failure):  # a record must never fail a job
        repository = Repository.around(Path(path))
        commit = repository.head() if repository else ""
        if not repository or not commit:
            return Revision()
        patch = _patch(repository, commit)
        if not patch:
            return Revision(commit)
        if len(patch) <= _LARGEST_PATCH:
            name = store_patch(Cache(cache_dir, _SECONDS_TO_STORE), key, patch)
            return Revision(commit, dirty=True, patch=name)
    return Revision(commit, dirty=bool(commit))


def _patch(repository: Repository, commit: str) -> bytes:
    """`git apply` skips the line that names the untracked files that did not fit."""
    sizes = {}
    for name in repository.untracked():
        if not name.endswith("/") and not JOB_OUTPUT.fullmatch(os.path.basename(name)):
            with suppress(FileNotFoundError):
                sizes[name] = os.lstat(repository.directory / name).st_size
    included = []
    left_out = []
    room = _UNTRACKED_BYTES
    for name in sorted(sizes, key=lambda name: (not name.endswith(".py"), sizes[name], name)):
        if sizes[name] <= room:
            room -= sizes[name]
            included.append(name)
        else:
            left_out.append(name)
    remark = f"Left out, as untracked and large: {show_some(list(map(ascii, left_out)), 20)}\n"
    return (remark.encode() if left_out else b"") + repository.diff(commit, included)


def changed_files(old: Revision, checkout: Checkout) -> list[str] | None:
    """The names in which `checkout` differs from an earlier one. None if that is not known."""
    if old.changed is None or checkout.files is None:
        return None
    earlier = {}
    if old.commit:
        repository = Repository.around(Path(checkout.path))
        if not repository or not repository.has_commit(old.commit):
            return None
        earlier = {name: _short(entry) for name, entry in repository.files_at(old.commit).items()}
    earlier = {name: short for name, short in (earlier | old.changed).items() if short}
    now = {name: _short(entry) for name, entry in checkout.files.items()}
    return sorted(_differing(earlier, now))


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> Iterable[str]:
    return (name for name in {*old, *new} if old.get(name) != new.get(name))


def _short(entry: str | None) -> str:
    return digest(entry)[:8] if entry else ""
