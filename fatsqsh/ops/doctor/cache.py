"""The cache's file system: locks, links, reflinks, modes and space."""

from __future__ import annotations

import fcntl
import os
import stat
from contextlib import ExitStack
from pathlib import Path

from fatsqsh.cache.layout import Cache, remove, time_limited
from fatsqsh.model.request import Settings
from fatsqsh.ops.doctor.finding import Finding, State, room
from fatsqsh.runtime.workdir import file_system, is_local
from fatsqsh.squashfs.copy import reflink
from fatsqsh.squashfs.superblock import PAGE
from fatsqsh.support.errors import Failure

_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_LOCAL_LOCKS_BY_DEFAULT = ("gpfs", "beegfs", "fuse")


def examine(settings: Settings) -> list[Finding]:
    try:
        return _examine(Cache.of(settings))
    except (Failure, OSError) as error:
        fix = "set --cache-dir to a directory that you can write"
        return [Finding("cache", State.FAILURE, str(error), fix)]


def lock_semantics(kind: str, options: list[str]) -> str:
    """Why a flock that succeeds here may succeed on other nodes too, or nothing."""
    local_options = _LOCAL_LOCK_OPTIONS.intersection(options)
    if local_options:
        return f"it is mounted with {min(local_options)}"
    if kind.startswith(_LOCAL_LOCKS_BY_DEFAULT):
        return f"that is the default of {kind}"
    return ""


@time_limited
def _examine(cache: Cache) -> list[Finding]:
    cache.create()
    sample = cache.temporary("file")
    copy = cache.temporary("file")
    link = cache.temporary("file")
    with ExitStack() as stack:
        for path in (sample, copy, link):
            stack.callback(remove, path)
        sample_file = stack.enter_context(open(cache.open(sample), "wb", buffering=0))
        copy_file = stack.enter_context(open(cache.open(copy), "wb"))
        sample_file.write(b"x" * PAGE)
        os.fsync(sample_file.fileno())
        findings = [
            _location(cache),
            _locks(sample_file.fileno(), sample),
            _links(sample, link),
            _reflinks(sample_file.fileno(), copy_file.fileno()),
        ]
    space = room("cache space", cache.space().free, "run `fatsqsh prune --min-free 10%` from cron")
    return [*findings, _modes(cache), space]


def _location(cache: Cache) -> Finding:
    detail = f"{cache.root} ({file_system(cache.root)[0]})"
    if is_local(cache.root):
        detail += "; only this node sees it"
    return Finding("cache", State.OK, detail)


def _locks(descriptor: int, path: Path) -> Finding:
    problem = _flock_problem(descriptor, path)
    if problem:
        return Finding("locks", State.OK, f"{problem}. Claim files keep builders apart")
    return Finding("locks", State.OK, "flock works")


def _flock_problem(descriptor: int, path: Path) -> str:
    """Takes the lock twice. Where flock works, the second try is refused."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with open(path, "r+b") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        why = lock_semantics(*file_system(path.parent))
        if why:
            return f"flock holds only within a node: {why}"
        return ""
    except OSError as error:
        return f"flock fails: {error.strerror}"
    return "flock does nothing"


def _links(path: Path, link: Path) -> Finding:
    try:
        os.link(path, link)
    except OSError as error:
        detail = f"{error.strerror}, so a rebuilt image may go stale under a running job"
        fix = "give each commit a URL of its own, and avoid --refresh"
        return Finding("hard links", State.WARNING, detail, fix)
    return Finding("hard links", State.OK, "supported")


def _reflinks(source: int, target: int) -> Finding:
    try:
        reflink(source, target, PAGE)
    except OSError:
        return Finding("reflinks", State.OK, "none, so each image holds a copy of its base")
    return Finding("reflinks", State.OK, "supported")


def _modes(cache: Cache) -> Finding:
    mode = stat.S_IMODE(cache.directory.stat().st_mode)
    share = f"to share it: chgrp GROUP {cache.directory}; chmod 2775 {cache.directory}"
    if cache.root != cache.directory:
        detail = f"{mode:o}: anyone can write, so each user has a private cache"
        return Finding("modes", State.WARNING, detail, share)
    if mode & stat.S_IWGRP and mode & stat.S_ISVTX:
        detail = f"{mode:o}: the sticky bit keeps users from pruning for each other"
        return Finding("modes", State.WARNING, detail, share)
    group_rights = mode & stat.S_IRWXG
    closed = [
        str(path)
        for path in cache.root.iterdir()
        if path.is_dir() and group_rights & ~path.stat().st_mode
    ]
    if closed:
        detail = f"{closed[0]} is less open to the group than the cache is"
        fix = f"as their owner: chmod -R g+rwX {' '.join(closed)}"
        return Finding("modes", State.WARNING, detail, fix)
    if mode & stat.S_IWGRP:
        return Finding("modes", State.OK, f"{mode:o}: its group can build")
    return Finding("modes", State.OK, f"{mode:o}: only its owner can build")
