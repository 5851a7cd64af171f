"""The key of a live checkout, which counts only the files that the install reads.

The plan names some of them: requirements, locks, and the inputs of steps. Which others a project's
build backend or a `finish` command reads is known only once it has run. So, as in ccache:

1. The first key counts every file. Its build observes what the install reads, and records that.
2. A later checkout that agrees with a record takes that build's key. Any other starts at 1.

A key so keeps one meaning, and a lost record costs only a build.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.cache.directory import Cache, read_record, time_limited, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.core import context, report
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.errors import CannotBeLive, Failure
from fatsqsh.core.install import DETECT, Install
from fatsqsh.core.records import Record
from fatsqsh.core.request import LINK, Checkout, Request, digest
from fatsqsh.core.units import show_some
from fatsqsh.guest.projects import ANY_PYTHON, BUILD_FILES
from fatsqsh.guest.steps import (
    AskBackend,
    InstallPylock,
    InstallRequirements,
    InstallWheels,
    PlaceSource,
    Stage,
    Step,
    Sync,
)
from fatsqsh.guest.wheels import Wheel
from fatsqsh.plan.defaults import is_detected, with_defaults
from fatsqsh.plan.detect import DETECTED_REQUIREMENTS
from fatsqsh.plan.plan import Plan
from fatsqsh.plan.unfollowed import DEPENDENCY_FILES
from fatsqsh.sources.scan import entry_of

_MOST_RECORDS = 10  # for one plan, such as one for each branch that is in use
_EVERY_EDIT_BUILDS = "every edit of the checkout builds again"


_SCRIPT = re.compile(r".*(\.(py|sh|cmake|mk)|CMakeLists\.txt|Makefile|meson\.build|build\.rs)")
_WORD = re.compile(r"[\w.+-]+")
_SPELLED_ENDING = re.compile(r"""(?:["'}]|%s|\*[\w-]*)(\.\w+)\b(?![./])""")  # ".cu", *.cu
_LISTS_FILES = re.compile(r"(glob|listdir|scandir|iterdir|walk|read_dir)\(|GLOB|wildcard|\w/\*")
_END_OF_A_PATH = re.compile(r"""(?<=["'/])[\w.+-]+(?=/?["'])|[\w.+-]+(?=/\*)""")  # "a/b" or b/*
_ANY_ENDING = "*"


class _Records(Record):
    builds: Sequence[InstallReads] = ()  # the latest first


class _PlanReads(NamedTuple):
    content: str  # a hash of what the plan reads of the checkout
    is_all: bool  # no step sees any more of it


class _ReadsIgnoredFile(Exception):
    """The plan reads a file that is no part of the checkout."""


def as_live(request: Request, checkout: Checkout) -> Checkout:
    if request.recipe.install.source_dir == "/tmp":
        raise CannotBeLive('a checkout cannot be mounted over /tmp; choose another "source-dir"')
    # The first edit must not change the version that a project takes from git.
    git = checkout.git and checkout.git._replace(is_dirty=False)
    live = checkout._replace(is_live=True, whole_content=checkout.content, git=git)
    try:
        planned = _plan_reads(live, request.recipe.install)
    except _ReadsIgnoredFile:
        report.note(f"{_EVERY_EDIT_BUILDS}: git ignores a requirements file")
        return live
    except InstallError:
        return live  # the build reports what is wrong with the checkout
    if planned.is_all:
        return live._replace(content=planned.content)
    live = live._replace(planned_content=planned.content)
    return live._replace(content=_recorded_content(request._replace(checkout=live)) or live.content)


def _recorded_content(request: Request) -> str | None:
    """The content in the key of an earlier build that read nothing that has changed since."""
    files = (request.checkout and request.checkout.files) or {}
    try:
        builds = _use_records(Cache.of(request.settings), request)
    except (Failure, OSError):  # whoever looks for the image reports the cache's fault
        return None
    changes = []
    for build in builds:
        changes.append(build.changes(files))
        if not changes[-1]:
            return build.content
    if changes:
        changed = show_some(min(changes, key=len))
        report.note(f"the install reads what has changed in the checkout: {changed}")
    return None


def record_reads(cache: Cache, request: Request, tree: Path, opened: set[str] | None) -> None:
    """Record what the request's build has opened of `tree`. None means that this is not known."""
    assert request.checkout
    content = request.checkout.content
    builds = [build for build in _use_records(cache, request) if build.content != content]
    if opened is None:
        report.note(f"{_EVERY_EDIT_BUILDS}: inotify could not show which files the install reads")
    else:
        builds.insert(0, reads_of(content, tree, opened))
    with suppress(OSError):
        path = _records_path(cache, request)
        write_record(cache.made_from(path), path, _Records(builds[:_MOST_RECORDS]))


class _Refusal(Record):
    reason: str = ""


def remember_refusal(cache: Cache, request: Request, reason: str) -> None:
    """Only a build finds that an install cannot be live, and no later job should pay for another.

    An empty reason forgets the refusal.
    """
    path = _refusal_path(cache, request)
    with suppress(OSError):
        if reason:
            write_record(cache, path, _Refusal(reason))
        else:
            path.unlink()


@time_limited
def raise_remembered_refusal(cache: Cache, request: Request) -> None:
    with suppress(FileNotFoundError):  # there may be no cache yet
        path = _refusal_path(cache, request)
        if reason := read_record(_Refusal, path).reason:
            with suppress(OSError):  # prune goes by its time
                os.utime(path)
            raise Failure(Cause.NOT_LIVE, f"{reason} (--live tries again)")


def _refusal_path(cache: Cache, request: Request) -> Path:
    return cache.record(Area.READS, digest(["refusal", _records_path(cache, request).stem]))


@time_limited
def _use_records(cache: Cache, request: Request) -> Sequence[InstallReads]:
    path = _records_path(cache, request)
    with suppress(OSError):  # prune goes by its time
        os.utime(path)
    return read_record(_Records, path).builds


def _records_path(cache: Cache, request: Request) -> Path:
    """One file serves all the requests that differ only in files that the plan does not read."""
    assert request.checkout
    content = request.checkout.planned_content or request.checkout.content
    planned = request.checkout._replace(content=content)
    return cache.record(Area.READS, request._replace(checkout=planned).key)


def _plan_reads(checkout: Checkout, install: Install) -> _PlanReads:
    files = checkout.files or {}
    tree = Path(checkout.path)
    read: set[str] = set()
    if is_detected(install):  # the build is refused unless it follows these
        read.update(name for name in files if os.path.basename(name) in DEPENDENCY_FILES)
    install = _without_search(with_defaults(tree, install, is_checkout=True), files)
    plan = Plan(tree, install, context.environ(), checkout.origin, has_ignored_files=True)
    instructions = []
    read.update(wheel.path for wheel in plan.wheels)
    of_a_project = (*BUILD_FILES, "requirements.txt")
    read.update(os.path.normpath(f"{one}/{name}") for one in plan.projects for name in of_a_project)
    is_all = True
    for step in plan.steps():
        action = step.action
        if isinstance(action, AskBackend):
            # Only the build can ask the backend. Its answer follows from the files that it reads.
            directory = action.directory
            plan.learn(step, Wheel(directory, f"p{digest(directory)}", "0", ANY_PYTHON, (), ()))
        elif step.inputs:
            instructions.append(step.inputs.identity)
            read.update(step.inputs.files)
        else:
            instructions.append(_lines_of(step))
            if isinstance(action, Sync | InstallPylock):
                read.add(action.lock.path)
            if step.stage is Stage.COMMIT and not isinstance(action, PlaceSource | InstallWheels):
                is_all = False
    if not plan.requirement_files <= files.keys():
        raise _ReadsIgnoredFile
    for name in read.intersection(checkout.left_out):
        problem = f"the install reads {name}, which is untracked, and large or private"
        raise CannotBeLive(f"{problem}; `git add` it")
    content = digest([instructions, {name: files[name] for name in read if name in files}])
    return _PlanReads(content, is_all)


def _without_search(install: Install, files: Collection[str]) -> Install:
    """Detection would search the whole directory, with the data that git ignores."""
    wheels = [name for name in files if name.endswith(".whl")]
    depth = min((name.count("/") for name in wheels), default=0)
    nearest = tuple(sorted(name for name in wheels if name.count("/") == depth))
    if DETECT in install.wheels:
        install = install._replace(wheels=(*_named(install.wheels), *nearest))
    if not any(name.endswith(DETECTED_REQUIREMENTS) for name in files):
        install = install._replace(requirements=_named(install.requirements))
    return install


def _named(patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(pattern for pattern in patterns if pattern != DETECT)


def _lines_of(step: Step) -> list[str]:
    if isinstance(step.action, InstallRequirements):
        return [str(line.directive) for line in step.action.entries()]
    return []


class InstallReads(Record):
    """The files that an install has opened, and the directories that it has listed.

    Neither shows which names it looked for in vain. Nearly every install lists the top of its
    project, where jobs also leave their results, so not every new name can count. `picks` says
    which do. Names start at the top of the checkout, which is itself the directory "".
    """

    content: str  # the `Checkout.content` in the key of that build
    files: Mapping[str, str]  # those that were read, as in `Checkout.files`
    # For each directory, the endings of the files that the install takes from it.
    # None for a directory that it neither listed nor read a file of.
    endings: Mapping[str, Sequence[str] | None]
    # Any word of the install's scripts may be a file's name, or a secret. So these are hashes.
    words: Sequence[int]
    picked: Sequence[str] = ()  # what `picks` gave for the checkout of that build

    def changes(self, files: Mapping[str, str]) -> list[str]:
        """The names in which a checkout differs, as far as that install could tell."""
        edited = {name for name, entry in self.files.items() if files.get(name) != entry}
        return sorted(edited | (self.picks(files) ^ set(self.picked)))

    def picks(self, names: Collection[str]) -> set[str]:
        """The files and the directories that count by being there."""
        words = set(self.words)
        read_names = {os.path.basename(name) for name in self.files}
        packages = {os.path.dirname(name) for name in names if name.endswith("/__init__.py")}
        named = self._named_directories(names, words)
        picked = {f"{directory}/" for directory in named}
        for name in names:
            directory, _, file = name.rpartition("/")
            ending = os.path.splitext(file)[1]
            endings = self._endings_taken_from(directory)
            # A directory that a script names may be on a search path, as one of headers is.
            may_shadow = file in read_names and not named.isdisjoint(_above(name))
            if (_hash(file) in words or may_shadow) and file != "__init__.py":
                picked.add(name)
            elif endings is None:
                continue
            elif ending in endings or _ANY_ENDING in endings:
                picked.add(name)
            elif ending == ".py" and not packages.intersection(_above(directory)):
                # An editable install lists the outermost packages. Python finds the inner ones.
                picked.add(name if file == "__init__.py" else f"{directory}/")
        return picked

    def _named_directories(self, names: Iterable[str], words: set[int]) -> set[str]:
        """Those that a script names. Nothing in a new one that it does not name can be meant."""
        directories = set(map(os.path.dirname, names))
        directories.update(*map(_above, list(directories)))
        named = set()
        for directory in sorted(directories - {""}):
            parent, name = os.path.split(directory)
            is_reached = parent in self.endings or parent in named
            if is_reached and _hash(name) in words and not name.isdecimal():
                named.add(directory)
        return named

    def _endings_taken_from(self, directory: str) -> Sequence[str] | None:
        """A directory that is new since the build is treated as the nearest one above it."""
        while directory and directory not in self.endings:
            directory = os.path.dirname(directory)
        return self.endings.get(directory)


def reads_of(content: str, tree: Path, opened: Collection[str]) -> InstallReads:
    """`tree` has the checkout's files as they were before the install opened those paths."""
    listings = _listings(tree)
    names = [name for listing in listings.values() for name in listing]
    # A file that is opened through a link is reported under its own name, so every link counts.
    read = {name for name in names if name in opened or (tree / name).is_symlink()}
    files = {name: entry_of(tree / name) for name in read}
    texts = {
        name: os.fsdecode((tree / name).read_bytes())
        for name, entry in files.items()
        if (_SCRIPT.fullmatch(name) or name.endswith(BUILD_FILES)) and not entry.startswith(LINK)
    }
    scripts = [text for name, text in texts.items() if _SCRIPT.fullmatch(name)]
    spelled = {ending for script in scripts for ending in _SPELLED_ENDING.findall(script)}
    taken_whole = {name for script in scripts for name in _directories_taken_whole(script)}
    endings: dict[str, list[str] | None] = dict.fromkeys(listings)
    for directory, listing in listings.items():
        if (directory or ".") in opened or not read.isdisjoint(listing):
            taken = spelled | _endings_read_in_full(listing, read)
            if os.path.basename(directory) in taken_whole:
                taken.add(_ANY_ENDING)
            endings[directory] = sorted(taken)
    words = {_hash(word) for text in texts.values() for word in _WORD.findall(text)}
    reads = InstallReads(content, files, endings, sorted(words))
    return replace(reads, picked=sorted(reads.picks(names)))


def _directories_taken_whole(script: str) -> list[str]:
    """A script that lists files, and spells no ending for them, may list any path that it names."""
    lines = filter(_LISTS_FILES.search, script.splitlines())
    if all(map(_SPELLED_ENDING.search, lines)):
        return []
    return _END_OF_A_PATH.findall(script)


def _listings(tree: Path) -> dict[str, list[str]]:
    """The files and links of each directory."""
    listings: dict[str, list[str]] = {}
    pending = [""]
    for directory in pending:  # the loop appends the subdirectories
        listings[directory] = []
        for entry in os.scandir(tree / directory):
            name = os.path.join(directory, entry.name)
            if not entry.is_dir(follow_symlinks=False):
                listings[directory].append(name)
            elif entry.name != ".git":
                pending.append(name)
    return listings


def _endings_read_in_full(listing: Sequence[str], read: set[str]) -> set[str]:
    """An install that has read every file of a kind in a directory would read one more."""
    others = {name for name in listing if os.path.basename(name) not in BUILD_FILES}
    endings = _endings(others & read) - _endings(others - read)
    if listing and others == set(listing) and others <= read:
        endings.add(_ANY_ENDING)
    return endings


def _endings(names: Iterable[str]) -> set[str]:
    return {os.path.splitext(name)[1] for name in names}


def _above(directory: str) -> Iterable[str]:
    while directory := os.path.dirname(directory):
        yield directory


def _hash(word: str) -> int:
    return zlib.crc32(os.fsencode(word))
