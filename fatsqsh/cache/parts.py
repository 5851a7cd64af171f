"""The parts of a cache that anyone can write: one private directory for each user.

Root works on each part with that user's file permissions. So no link that a user has made, or makes
meanwhile, can lead root anywhere that the user could not go. What root writes there is the user's,
and it all works on NFS with root_squash.
"""

from __future__ import annotations

import os
import pwd
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar, cast

from fatsqsh.cache.directory import Cache, time_limited
from fatsqsh.core import context, kernel, report
from fatsqsh.core.errors import Failure

T = TypeVar("T")

_NO_GROUP = 65534


class Part(NamedTuple):
    cache: Cache
    uid: int | None = None  # None for the caller's own

    @contextmanager
    def acting(self) -> Iterator[Cache]:
        with nullcontext() if self.uid is None else acting_as(self.uid):
            yield self.cache


@contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Only this thread, and those that it starts, are the user within the block."""
    own_groups = os.getgroups()
    groups = _groups_of(uid)
    try:
        kernel.set_file_user(uid, groups[0], groups)
        yield
    finally:
        kernel.set_file_user(os.geteuid(), os.getegid(), own_groups)


def _groups_of(uid: int) -> list[int]:
    """The primary one comes first."""
    with suppress(KeyError):
        account = pwd.getpwuid(uid)
        return [account.pw_gid, *os.getgrouplist(account.pw_name, account.pw_gid)]
    return [_NO_GROUP]


@context.once_per_call
@time_limited
def parts_of(cache: Cache) -> list[Part]:
    """The cache itself. For root, in a cache that anyone can write, the part of every user."""
    if os.geteuid() or not cache.directory.is_dir():
        return [Part(cache)]
    if not cache.directory.stat().st_mode & stat.S_IWOTH:
        return [Part(cache)]
    parts = []
    for name in sorted(os.listdir(cache.directory)):
        with suppress(FileNotFoundError):
            status = os.lstat(cache.directory / name)
            is_private = stat.S_ISDIR(status.st_mode) and not status.st_mode & stat.S_IWOTH
            if is_private and name == f"user-{status.st_uid}":
                parts.append(
                    Part(Cache(cache.directory / name, cache.timeout), status.st_uid or None)
                )
    return parts


def in_each_part(
    cache: Cache, work: Callable[[Cache], T], errors: list[str] | None = None
) -> dict[Part, T]:
    """A fault in one user's part stops no other. It goes to `errors`, or else to the listener."""
    results = {}
    for part in parts_of(cache):
        try:
            with part.acting() as own:
                results[part] = work(own)
        except (OSError, Failure) as error:
            if part.uid is None:
                raise
            problem = f"cannot read {part.cache.directory}: {error}"
            if errors is None:
                report.note(problem)
            else:
                errors.append(problem)
    return results


def added(first: T, second: T) -> T:
    """Two parts' results as one: numbers add up, lists join, and so do the fields of records."""
    total: Any
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        total = type(first)(*map(added, first, cast(Any, second)))
    elif isinstance(first, dict) and isinstance(second, dict):
        both = {name: added(first[name], second[name]) for name in first if name in second}
        total = first | second | both
    elif isinstance(first, list | tuple):
        total = [*first, *cast(Any, second)]
    else:
        total = cast(Any, first) + second
    return cast(T, total)
