"""The key of a live checkout, which counts only the files that the install reads.

The plan names some of them: requirements, locks, and the inputs of steps. Which others a project's
build backend or a `finish` command reads is known only once it has run. So, as in ccache:

1. The first key counts every file. Its build observes what the install reads, and records that.
2. A later checkout that agrees with a record takes that build's key. Any other starts at 1.

A key so keeps one meaning, and a lost record costs only a build.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.directory import Cache, read_record, time_limited, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.core import context, report
from fatsqsh.core.causes import InstallError
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.install import DETECT, Install
from fatsqsh.core.records import Record
from fatsqsh.core.request import Checkout, Request, digest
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
from fatsqsh.sources.install_reads import InstallReads, reads_of

_MOST_RECORDS = 10  # for one plan, such as one for each branch that is in use
_EVERY_EDIT_BUILDS = "every edit builds again despite --live"


class _Records(Record):
    builds: Sequence[InstallReads] = ()  # the latest first


class _PlanReads(NamedTuple):
    content: str  # a hash of what the plan reads of the checkout
    is_all: bool  # no step sees any more of it


class _ReadsIgnoredFile(Exception):
    """The plan reads a file that is no part of the checkout."""


def as_live(request: Request, checkout: Checkout) -> Checkout:
    if request.recipe.install.source_dir == "/tmp":
        raise UsageError('--live cannot mount the checkout over /tmp; choose another "source-dir"')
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


@time_limited
def _use_records(cache: Cache, request: Request) -> Sequence[InstallReads]:
    path = _records_path(cache, request)
    with suppress(OSError):  # prune goes by its time
        os.utime(path)
    return read_record(_Records, path).builds


def _records_path(cache: Cache, request: Request) -> Path:
    """One file serves all the requests that differ only in files that the plan does not read."""
    assert request.checkout
    planned = request.checkout._replace(content=request.checkout.planned_content)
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
        problem = f"--live leaves out {name}, which is untracked, and large or private"
        raise UsageError(f"{problem}; `git add` it")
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
