"""What a job sees of the host, and where its command starts.

The image is read-only, so a write either reaches one of these mounts or fails at once. A mount that
the user did not ask for never covers a file of the image.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import BAKED_SOURCE, PLACEHOLDER_FILES, is_under_tmp
from fatsqsh.core.errors import CannotBeLive, Failure
from fatsqsh.core.files import names_in
from fatsqsh.core.job_setup import JobSetup, Mount
from fatsqsh.core.request import Request
from fatsqsh.core.units import show_some
from fatsqsh.squashfs.reader import has_files_in

# A mount at one of these would hide what the container needs.
_SYSTEM_DIRECTORY = re.compile(r"/(opt|var|tmp|run)?|/(usr|etc|s?bin|lib\w*|proc|sys|dev)(/.*)?")
# pyxis splits a mount at commas and colons, and has a shell read it.
UNMOUNTABLE = re.compile(r'[,:$`"\\\n]')
_ASIDE = "/host"  # a directory goes below this, if the image has files at its own path
_MOST_MOUNTS = 100  # of links and data directories. Each adds to the start, and to srun's line
_MOST_HOPS = 40  # from link to link, as in Linux


class View(NamedTuple):
    mounts: Sequence[Mount] = ()
    directory: str | None = None  # None for the image's working directory
    home: str = ""  # empty if the container's own HOME stays

    def command(self, words: Sequence[str]) -> list[str]:
        """Wrap `words` in a `cd` that runs after the job script, which may create source-dir."""
        if self.directory is None:
            return list(words)
        return ["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "fatsqsh", self.directory, *words]


def view_of(request: Request, images: Sequence[Path]) -> View:
    """A launcher's own srun line gets only a live checkout, and chooses its own directory."""
    if request.job is None:
        return View(live_mounts(request))
    with has_files_in(images, ignoring=PLACEHOLDER_FILES) as has_files:
        return _Planner(request, request.job, has_files).view()


def live_mounts(request: Request) -> list[Mount]:
    """A live checkout, over source-dir and at its own path."""
    if request.checkout is None or not request.is_live:
        return []
    path = request.checkout.path
    source_dir = request.recipe.install.source_dir
    if UNMOUNTABLE.search(path + source_dir):
        raise CannotBeLive(f'{path} cannot be mounted on {source_dir}: one of ,:$`" is in the way')
    targets = [source_dir] if _SYSTEM_DIRECTORY.fullmatch(path) else [source_dir, path]
    return [Mount(path, target, writable=True) for target in dict.fromkeys(targets)]


class _Planner:
    def __init__(self, request: Request, job: JobSetup, has_files: Callable[[str], bool]) -> None:
        self.request = request
        self.job = job
        self.source_dir = request.recipe.install.source_dir
        self._has_files = has_files
        self._mounts: list[Mount] = []
        self._aside: dict[str, str] = {}  # the directories that could not have their own paths
        self._left_out: list[str] = []

    def view(self) -> View:
        home = self._place_home()
        checkout_places = self._mount_live_checkout()
        for directory in self.job.own_directories:
            self._place(directory)
        start = self._start(checkout_places)
        for directory, place in self._aside.items():
            report.note(f"the image has files in {directory}, so yours are in {place}")
        self._follow_links_in_time(home, checkout_places)
        unasked = sorted(self._mounts, key=lambda mount: len(Path(mount.target).parts))
        return View([*unasked, *self.job.mounts], start, home)

    def _place_home(self) -> str:
        if not self.job.home:
            return ""
        place = self._place(self.job.home)
        if place == self.job.home:  # `..` leads from the current directory to its real path
            self._show(os.path.realpath(place), os.path.realpath(place))
        return place

    def _mount_live_checkout(self) -> list[str]:
        """Its places in the container. The command starts in the last."""
        if not (mounts := live_mounts(self.request)):
            return []
        over_source_dir, *at_own_path = mounts
        self._mounts.append(over_source_dir)
        own = [mount.target for mount in at_own_path if self._show(mount.source, mount.target)]
        return [over_source_dir.target, *own]

    def _start(self, checkout_places: Sequence[str]) -> str | None:
        """A tarball's job starts in the image, where no checkout can shadow its wheel."""
        job = self.job
        checkout = self.request.installed_checkout
        in_image = job.directory if job.may_start_in_image else None
        if job.has_workdir or (self.request.has_workdir and not job.is_chdir):
            return None
        if self.request.has_tarball:
            return in_image
        if checkout:
            top = checkout_places[-1] if checkout.is_live else self.source_dir
            within = _relative(job.directory, checkout.path)
            if within is not None and (checkout.is_live or job.is_chdir):
                start = os.path.normpath(f"{top}/{within}")
                # A copy has no empty directory. Any other that it lacks may have later code.
                if not checkout.is_live and not names_in(Path(job.directory)):
                    self._show(job.directory, start)
                return start
            if not checkout.is_live:
                return in_image or top
            if job.may_freeze and not job.is_chdir:  # as it would in the frozen copy
                return top
        if place := self._place(job.directory) or in_image:
            return place
        otherwise = f"in {checkout_places[-1]}" if checkout else "where the image says"
        report.note(f"{job.directory} cannot be mounted, so the command starts {otherwise}")
        return checkout_places[-1] if checkout else None

    def _place(self, directory: str) -> str:
        """Mount a directory, and return where the job finds it. Empty if it cannot be mounted."""
        source = os.path.realpath(directory)
        if not os.path.isdir(source) or not _is_mountable(source, directory):
            return ""
        if self._show(source, directory):
            return directory
        if self.request.is_live and self.request.checkout:
            within = _relative(source, self.request.checkout.path)
            if within is not None:
                return os.path.normpath(f"{self.source_dir}/{within}")
        if not self._show(source, _ASIDE + directory):
            return ""
        return self._aside.setdefault(directory, _ASIDE + directory)

    def _show(self, source: str, target: str) -> bool:
        """Make the container's path `target` lead to the host's real path `source`.

        Below a mount, the job meets the host's links. So this mounts where they end.
        """
        for _ in range(_MOST_HOPS):
            above = [mount for mount in self._mounts if _relative(target, mount.target) is not None]
            if not above:
                break
            mount = max(above, key=lambda mount: len(mount.target))
            if (end := _after_first_link(target, mount)) is None:
                return os.path.realpath(target.replace(mount.target, mount.source, 1)) == source
            target = end
        if not _is_mountable(source, target) or self._covers_a_file(target):
            return False
        self._mounts.append(Mount(source, target, writable=True, is_optional=True))
        return True

    def _covers_a_file(self, target: str) -> bool:
        if self.request.installed_checkout or self.request.has_tarball:
            if _relative(self.source_dir, target) is not None:
                return True
            within = _relative(target, self.source_dir)
            if within is not None and is_under_tmp(self.source_dir):
                return self._has_files(f"{BAKED_SOURCE}/{within}")
        return not is_under_tmp(target) and self._has_files(target)

    def _follow_links_in_time(self, home: str, checkout_places: Sequence[str]) -> None:
        """A link may lead to a file system that hangs, which the job may not even need."""
        seconds = self.request.settings.cache_timeout
        late = Failure(Cause.TIMEOUT, f"a link leads to where nothing answers in {seconds:g}s")

        def follow() -> None:
            for source, target in self._linked_paths(home, checkout_places):
                tasks.checkpoint()
                if len(self._mounts) > _MOST_MOUNTS or not self._show(source, target):
                    self._left_out.append(source)

        try:
            tasks.within(seconds, late, follow)
        except Failure as failure:
            report.note(f"{failure}, so some links may dangle; see --no-mount-data")
        if left_out := [path for path in self._left_out if not _SYSTEM_DIRECTORY.fullmatch(path)]:
            why = "a mount must cover no file of the image, and have a plain name"
            why += f", and {_MOST_MOUNTS} are the limit"
            report.note(f"not mounting {show_some(sorted(set(left_out)))}: {why}; see --mount")

    def _linked_paths(self, home: str, live_places: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Real paths of the host, each with a path in the container that should lead to it."""
        checkout = self.request.installed_checkout
        for name in (*self.job.data_directories, *self.job.links) if checkout else ():
            assert checkout
            path = f"{checkout.path}/{name}"
            if not os.path.exists(path):
                continue
            source = os.path.realpath(path)
            yield from ((source, f"{place}/{name}") for place in live_places)
            if not checkout.is_live and (target := self._in_frozen_copy(name, path)):
                yield source, target
        for name in self.job.links_in_home if home else ():
            if os.path.isdir(path := f"{self.job.home}/{name}"):
                yield os.path.realpath(path), f"{home}/{name}"

    def _in_frozen_copy(self, name: str, path: str) -> str | None:
        """The copy has the links that git does not ignore, and those need only their ends."""
        place = f"{self.source_dir}/{name}"
        if not self._covers_a_file(place):
            return place
        if not os.path.islink(path):  # the install has made a directory of that name
            return None
        end = os.path.normpath(os.path.join(os.path.dirname(place), os.readlink(path)))
        return end if _relative(end, self.source_dir) is None else None


def _after_first_link(target: str, mount: Mount) -> str | None:
    """`target`, a path below `mount`, with its first link followed. None if it has no link."""
    parts = PurePosixPath(target).relative_to(mount.target).parts
    for count in range(1, len(parts) + 1):
        on_host = Path(mount.source, *parts[:count])
        if os.path.islink(on_host):
            parent = Path(mount.target, *parts[: count - 1])
            return os.path.normpath(Path(parent, os.readlink(on_host), *parts[count:]))
    return None


def _relative(path: str, top: str) -> str | None:
    """`path` from `top`, or None if it is not within it."""
    return os.path.relpath(path, top) if PurePosixPath(path).is_relative_to(top) else None


def _is_mountable(source: str, target: str) -> bool:
    return not UNMOUNTABLE.search(source + target) and not _SYSTEM_DIRECTORY.fullmatch(target)
