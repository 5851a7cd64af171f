"""The cache's file system: locks, links, reflinks, modes and space."""

from __future__ import annotations

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from fatsqsh.cache.layout import Cache, remove
from fatsqsh.model.request import Settings
from fatsqsh.ops.doctor.finding import Finding, room
from fatsqsh.runtime.workdir import file_system, is_local
from fatsqsh.squashfs.copy import reflink
from fatsqsh.squashfs.superblock import PAGE
from fatsqsh.support.errors import Failure

_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}


def examine(settings: Settings) -> list[Finding]:
    cache = Cache(settings.cache_dir, settings.cache_timeout)
    try:
        return cache.with_timeout(lambda: list(_examine(cache)))
    except (Failure, OSError) as error:
        return [
            Finding(
                "cache", "failure", str(error), "set --cache-dir to a directory that you can write"
            )
        ]


def lock_semantics(kind: str, options: list[str]) -> str:
    """Why a flock that succeeds here may succeed on other nodes too, or nothing."""
    if local := _LOCAL_LOCKS.intersection(options):
        return f"it is mounted with {min(local)}"
    return f"that is the default of {kind}" if kind.startswith(("gpfs", "beegfs", "fuse")) else ""


def _examine(cache: Cache) -> Iterator[Finding]:
    cache.create()
    paths = [cache.temporary("file") for _ in range(3)]
    try:
        with (
            open(cache.open(paths[0]), "wb", buffering=0) as first,
            open(cache.open(paths[1]), "wb") as second,
        ):
            first.write(b"x" * PAGE)
            os.fsync(first.fileno())
            where = f"{cache.root} ({file_system(cache.root)[0]})"
            yield Finding(
                "cache", "ok", f"{where}; only this node sees it" if is_local(cache.root) else where
            )
            yield _locks(cache, first.fileno(), paths[0])
            yield _links(paths[0], paths[2])
            yield _reflinks(first.fileno(), second.fileno())
    finally:
        for path in paths:
            remove(path)
    yield _modes(cache)
    yield room(
        "cache space",
        shutil.disk_usage(cache.root).free,
        "run `fatsqsh prune --min-free 10%` from cron",
    )


def _locks(cache: Cache, descriptor: int, path: Path) -> Finding:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with open(path, "r+b") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
        problem = "flock does nothing"
    except BlockingIOError:
        why = lock_semantics(*file_system(cache.root))
        problem = why and f"flock holds only within a node: {why}"
    except OSError as error:
        problem = f"flock fails: {error.strerror}"
    return Finding(
        "locks", "ok", f"{problem}. Claim files keep builders apart" if problem else "flock works"
    )


def _links(path: Path, link: Path) -> Finding:
    try:
        os.link(path, link)
    except OSError as error:
        detail = f"{error.strerror}, so a rebuilt image may go stale under a running job"
        return Finding(
            "hard links",
            "warning",
            detail,
            "give each commit a URL of its own, and avoid --refresh",
        )
    return Finding("hard links", "ok", "supported")


def _reflinks(source: int, target: int) -> Finding:
    try:
        reflink(source, target, PAGE)
    except OSError:
        return Finding("reflinks", "ok", "none, so each image holds a copy of its base")
    return Finding("reflinks", "ok", "supported")


def _modes(cache: Cache) -> Finding:
    mode = stat.S_IMODE(cache.directory.stat().st_mode)
    share = f"to share it: chgrp GROUP {cache.directory}; chmod 2775 {cache.directory}"
    if cache.root != cache.directory:
        return Finding(
            "modes",
            "warning",
            f"{mode:o}: anyone can write, so each user has a private cache",
            share,
        )
    if mode & stat.S_IWGRP and mode & stat.S_ISVTX:
        return Finding(
            "modes",
            "warning",
            f"{mode:o}: the sticky bit keeps users from pruning for each other",
            share,
        )
    if closed := [
        path
        for path in cache.root.iterdir()
        if path.is_dir() and ~path.stat().st_mode & mode & 0o070
    ]:
        fix = f"as their owner: chmod -R g+rwX {' '.join(map(str, closed))}"
        return Finding(
            "modes", "warning", f"{closed[0]} is less open to the group than the cache is", fix
        )
    return Finding(
        "modes",
        "ok",
        f"{mode:o}: {'its group' if mode & stat.S_IWGRP else 'only its owner'} can build",
    )
