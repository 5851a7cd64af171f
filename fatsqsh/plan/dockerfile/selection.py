"""Finds the files that a COPY, an ADD or a mount names in a tree.

The tree's top counts as the root: `..` stops there, and an absolute link begins there. So no path
leads out of the tree.
"""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterator, Sequence

from e2b_dockerfile_utils import PatternMatcher

from fatsqsh.container.root_files import Member
from fatsqsh.plan.dockerfile.steps import Paths

_MOST_LINKS = 40  # in one path, as in Linux
_WILDCARD = re.compile(r"[*?[]")


class Selection:
    """The constructor raises ValueError for a path that is missing."""

    def __init__(
        self,
        top: str,
        paths: Paths,
        ignored: Sequence[str] = (),
        on_file: Callable[[], None] = lambda: None,
    ) -> None:
        """`ignored` are the lines of a .dockerignore. `on_file` may end a long search."""
        self.top = top
        self.members: list[Member] = []  # each directory before its files
        self.sources: list[str] = []  # the paths that the patterns have led to, without any link
        self.needed: set[str] = set()  # the paths with which another tree gives the same selection
        self._paths = paths
        self._ignored = PatternMatcher(list(ignored)) if ignored else None
        self._excluded = PatternMatcher(list(paths.excludes)) if paths.excludes else None
        self._on_file = on_file
        for pattern in paths.patterns:
            self._add_pattern(pattern)

    def _add_pattern(self, pattern: str) -> None:
        # With --parents, a /./ says from where on the directories are kept.
        pivot = pattern.partition("/./")[0] if "/./" in pattern else ""
        parts = _parts_of(pattern)
        if self._paths.is_literal or not _WILDCARD.search(pattern):
            found = {pattern: parts}
        else:  # as in BuildKit, a glob need not match anything
            found = {"/".join(match): match for match in self._matches([], parts)}
        for name, match in found.items():
            if self._excluded and match and self._excluded.matches(match[-1]):
                continue
            if self._resolve(match) is None:
                raise ValueError(self._why_missing(name))
            self._add_match(match, len(_parts_of(pivot)))

    def _why_missing(self, pattern: str) -> str:
        if self._paths.stage:
            return f"{pattern} is not in {self._paths.stage}"
        path = "/".join(_parts_of(pattern))
        if self._ignored and self._ignored.matches(path):
            return f"{pattern} is left out of the context by .dockerignore, or as a job's output"
        if pattern.startswith("..") or os.path.islink(f"{self.top}/{path}"):
            return f"{pattern} leads to nothing within the context, and may not lead out of it"
        return f"{pattern} is not in the context, {self.top}; --source names another"

    def _matches(self, found: list[str], rest: list[str]) -> Iterator[list[str]]:
        if not rest:
            yield found
            return
        directory = self._resolve(found)
        if directory is None or not self._is_directory(directory):
            return
        is_any_depth = rest[0] == "**" and self._paths.keeps_parents
        if is_any_depth:
            yield from self._matches(found, rest[1:])
        for name in sorted(os.listdir(f"{self.top}/{directory}")):
            path = posixpath.join(directory, name)
            if is_any_depth:
                if rest[1:] and self._is_directory(path) and self._exists(path):
                    yield from self._matches([*found, name], rest)
            elif fnmatch.fnmatchcase(name, rest[0].replace("[^", "[!")) and self._exists(path):
                yield from self._matches([*found, name], rest[1:])

    def _resolve(self, parts: list[str], passed: set[str] | None = None) -> str | None:
        """The path without links, or None if nothing is there. `passed` gets what is on the way."""
        here = ""
        ahead = list(parts)
        links = 0
        while ahead:
            name = ahead.pop(0)
            if name in ("", ".", ".."):
                here = posixpath.dirname(here) if name == ".." else here
                continue
            path = posixpath.join(here, name)
            if links > _MOST_LINKS or not self._exists(path):
                return None
            if passed is not None:
                passed.add(path)
            if not os.path.islink(f"{self.top}/{path}"):
                here = path
                continue
            links += 1
            target = os.readlink(f"{self.top}/{path}")
            ahead[:0] = target.split("/")
            here = "" if target.startswith("/") else here
        return here

    def _exists(self, path: str) -> bool:
        if not os.path.lexists(f"{self.top}/{path}"):
            return False
        if not self._ignored or not self._ignored.matches(path):
            return True
        return self._is_directory(path) and any(self._walk(path, None))

    def _is_directory(self, path: str) -> bool:
        return stat.S_ISDIR(os.lstat(f"{self.top}/{path}").st_mode)

    def _add_match(self, parts: list[str], pivot: int) -> None:
        source = self._resolve(parts, self.needed) or ""
        self.sources.append(source)
        prefix = ""
        if self._paths.keeps_parents:
            for count in range(pivot + 1, len(parts) + 1):
                prefix = "/".join(parts[pivot:count])
                self.members.append(Member(f"{self.top}/{self._resolve(parts[:count])}", prefix))
        elif not self._is_directory(source):
            self.members.append(Member(f"{self.top}/{source}", parts[-1], is_named=True))
        if self._is_directory(source):
            for name in self._walk(source, self._excluded):
                path = posixpath.join(source, name)
                self.needed.add(path)
                self.members.append(Member(f"{self.top}/{path}", posixpath.join(prefix, name)))

    def _walk(self, source: str, excluded: PatternMatcher | None, below: str = "") -> Iterator[str]:
        """The names under `source`. A directory that is left out stays if a `!` line needs it."""
        with os.scandir(f"{self.top}/{source}/{below}") as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            self._on_file()
            name = posixpath.join(below, entry.name)
            rules = ((self._ignored, posixpath.join(source, name)), (excluded, name))
            against = [(rule, path) for rule, path in rules if rule and rule.matches(path)]
            if not entry.is_dir(follow_symlinks=False):
                if not against and (entry.is_symlink() or entry.is_file()):
                    yield name
            elif not against:
                yield name
                yield from self._walk(source, excluded, name)
            elif all(rule.may_match_under(path) for rule, path in against):
                kept = list(self._walk(source, excluded, name))
                yield from [name, *kept] if kept else ()


def _parts_of(pattern: str) -> list[str]:
    return [part for part in posixpath.normpath(f"/{pattern}").split("/") if part]
