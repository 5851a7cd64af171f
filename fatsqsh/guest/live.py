"""Prepares an image for --live, where jobs mount their checkout over source-dir.

The mount hides whatever the install has written there. Modules and metadata are therefore kept
elsewhere, and an install that has written anything else is refused.
"""

from __future__ import annotations

import filecmp
import os
import re
import select
import shutil
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Sequence, Tuple

from fatsqsh.core import kernel
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import HOME_IN_IMAGE, OMITTED_FILE_TEXT, UNMOUNTED_MARK
from fatsqsh.guest.packages import Python, installed_since_base, read_record
from fatsqsh.guest.projects import is_project
from fatsqsh.guest.workspace import Workspace

# By the last part of a module's name: its directories in the source, and whether each is a project.
Places = Dict[str, List[Tuple[str, bool]]]

_GENERATED = Path(HOME_IN_IMAGE, "generated")
# Under `build`, only setuptools' own directories match, since a job may need anything else there.
_NOT_NEEDED_BY_JOBS = re.compile(
    r".*/(__pycache__|\.eggs|\.git|\.pdm-build|Cargo\.lock"
    r"|build/(lib|temp|bdist|scripts)([.-][^/]*)?)"
)
_BUILD_DIRECTORY_MARKS = ("CMakeCache.txt", "meson-private")
_FOR_COMPILERS_AND_EDITORS = (".a", ".c", ".cpp", ".o", ".pyi")
_MOST_NAMED = 10
# The finder comes first, since the checkout may have old modules and metadata that git ignores.
_FINDER = """# Written by fatsqsh: finds what the project's install generated in its source.
import os, re, sys
from importlib.machinery import PathFinder
SOURCE, GENERATED, PLACES, EGG_INFOS = %r
def is_at(entry, directory):
    try:  # a job has the checkout at two paths
        return os.path.samefile(entry or ".", os.path.join(SOURCE, directory))
    except (OSError, TypeError):
        return False
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        stem = name.rpartition(".")[2]
        for directory, is_project in PLACES.get(stem, ()):
            entries = sys.path if path is None else path
            if (path is None and is_project) or any(is_at(one, directory) for one in entries):
                spec = PathFinder.find_spec(name, [os.path.join(GENERATED, directory)])
                if spec and spec.submodule_search_locations is not None:
                    tops = [GENERATED, SOURCE]
                    places = [os.path.join(top, directory, stem) for top in tops]
                    spec.submodule_search_locations = places
                return spec
    @staticmethod
    def find_distributions(context=None):
        site = os.path.dirname(__file__)
        entries = getattr(context, "path", ())
        for egg_info in EGG_INFOS if site in entries else ():
            directory, name = os.path.split(egg_info[: -len(".egg-info")])
            is_wanted = re.sub("[-_.]+", "_", context.name or name).lower() == name.lower()
            has_old_copy = os.path.exists(os.path.join(SOURCE, egg_info))
            if is_wanted and has_old_copy and any(is_at(one, directory) for one in entries):
                yield from PathFinder.find_distributions(type(context)(name=name, path=[site]))
sys.meta_path.insert(0, Finder)
"""


_OPENED = 0x20
_MOVED_AWAY = 0x40
_EVENTS_WERE_LOST = 0x4000
_EVENT = struct.Struct("iIII")  # the watch, the kind of event, a cookie, the length of the name
_BUFFER_SIZE = 1 << 16


def forget_files_of_base(workspace: Workspace) -> None:
    """Empty source-dir before the source is placed, unless a step's commands may have filled it."""
    if not any(step.run for step in workspace.install.steps):
        _empty(workspace.source_dir)


def prepare_for_mount(python: Python, workspace: Workspace) -> None:
    """Keep what jobs need of the install's files in source-dir. Call this after the last step."""
    site = Path(python.site_directories[0])
    modules = []
    egg_infos = []
    hidden = []
    for path in _written_by_install(workspace.source_dir, workspace.tree, python):
        name = path.relative_to(workspace.source_dir)
        if path.suffix == ".egg-info":
            egg_infos.append(str(name))
            if any(site.glob("*.egg-link")):  # `setup.py develop` leaves its only metadata here
                shutil.copytree(path, site / path.name, dirs_exist_ok=True)
        elif _is_module(path) and not os.path.lexists(workspace.tree / name):
            modules.append(name)
        elif path.suffix not in _FOR_COMPILERS_AND_EDITORS:
            hidden.append(str(name))
    if hidden:
        names = ", ".join(sorted(hidden)[:_MOST_NAMED]) + (", …" if hidden[_MOST_NAMED:] else "")
        problem = f"a mount would hide what the install wrote into the source: {names}"
        raise InstallError(Cause.NOT_LIVE, problem)
    if modules or egg_infos:
        places = _keep_modules(sorted(modules), workspace)
        facts = (str(workspace.source_dir), str(_GENERATED), places, sorted(egg_infos))
        (site / "_fatsqsh_generated.py").write_text(_FINDER % (facts,), "utf-8")
        (site / "_fatsqsh_generated.pth").write_text("import _fatsqsh_generated\n")
    if not workspace.install.check:  # checks run on the image, without any mount
        _empty(workspace.source_dir)
    (workspace.source_dir / UNMOUNTED_MARK).touch()


def _written_by_install(directory: Path, original: Path, python: Python) -> Iterator[Path]:
    for path in directory.iterdir():
        before = original / path.name
        if _NOT_NEEDED_BY_JOBS.fullmatch(str(path)):
            continue
        if path.is_symlink():
            if not before.is_symlink():
                yield path
        elif not before.exists() and any((path / one).exists() for one in _BUILD_DIRECTORY_MARKS):
            yield from _libraries_only_in(path, python)
        elif path.is_dir() and path.suffix != ".egg-info":
            if not (path / "CACHEDIR.TAG").exists():
                yield from _written_by_install(path, before, python)
        elif not (before.is_file() and filecmp.cmp(path, before)):
            yield path


def _libraries_only_in(build_directory: Path, python: Python) -> list[Path]:
    """Of CMake's or Meson's files, a job needs only the libraries that no package has a copy of."""
    installed = {
        os.path.basename(row[0])
        for one in installed_since_base(python)
        if (one.path / "RECORD").exists()
        for row in read_record(one.path)
    }
    return [path for path in build_directory.rglob("*.so") if path.name not in installed]


def require_no_omitted_file(opened: Iterable[str], workspace: Workspace) -> None:
    """A live checkout's large, untracked files are not stored, so the install must not read one."""
    for name in opened:
        path = workspace.tree / name
        if (
            path.is_file()
            and path.stat().st_size == len(OMITTED_FILE_TEXT)
            and path.read_bytes() == OMITTED_FILE_TEXT
        ):
            problem = f"the install reads {name}, which is untracked and large"
            raise InstallError(Cause.NOT_LIVE, f"{problem}; `git add` it, or have git ignore it")


def _is_module(path: Path) -> bool:
    """A shared library that is no extension is loaded by its path, which the mount hides."""
    if path.suffix == ".so" and path.is_file():
        return b"PyInit_" in path.read_bytes()
    return path.suffix == ".py" and path.is_file()


def _keep_modules(modules: Sequence[Path], workspace: Workspace) -> Places:
    """Copy the modules out of source-dir, and return where the finder must answer for them."""
    places: Places = {}
    for module in modules:
        (_GENERATED / module).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(workspace.source_dir / module, _GENERATED / module)
        # The finder also answers for each directory that the install made, or gave an __init__.py.
        found = module.parent if module.name == "__init__.py" else module
        for path in [found, *found.parents][:-1]:
            if path == found or not (workspace.tree / path).exists():
                place = (str(path.parent), is_project(workspace.tree / path.parent))
                stem = path.name.partition(".")[0]
                places[stem] = sorted({place, *places.get(stem, ())})
    return places


def _empty(directory: Path) -> None:
    for path in directory.glob("*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


class OpenedFiles:
    """Watches the directories that exist now. `stop` says what has been opened in them since.

    inotify reports every program's opens, on any mount. Access times would miss them all on a disk
    that is mounted with `noatime`, and would miss a copy that is made as a reflink.
    """

    def __init__(self, top: Path) -> None:
        self._directories: dict[int, str] = {}  # by watch
        self._opened: set[str] = set()
        self._is_complete = False
        self._is_stopping = threading.Event()
        # The kernel queues only some thousands of events, so they are taken as they come.
        self._reader = threading.Thread(target=self._read_events, daemon=True)
        directories = [directory for directory, _, _ in os.walk(top)]
        with suppress(OSError):  # the node's limit of watches may be too low
            self._inotify = kernel.new_inotify()
            for directory in directories:
                watch = kernel.watch(self._inotify, directory, _OPENED | _MOVED_AWAY)
                self._directories[watch] = os.path.relpath(directory, top)
            self._is_complete = self._reports_an_open(top)
        if self._is_complete:
            self._reader.start()

    def stop(self) -> list[str] | None:
        """Paths from the top, which is itself ".". None if some may have gone unobserved."""
        self._is_stopping.set()
        if self._reader.is_alive():
            self._reader.join()
        return sorted(self._opened) if self._is_complete else None

    def _reports_an_open(self, top: Path) -> bool:
        """Some file systems accept a watch and then report nothing."""
        os.listdir(top)
        return bool(select.select([self._inotify], [], [], 0)[0])

    def _read_events(self) -> None:
        while True:
            is_last_look = self._is_stopping.is_set()
            if select.select([self._inotify], [], [], 0 if is_last_look else 0.02)[0]:
                self._record(os.read(self._inotify, _BUFFER_SIZE))
            elif is_last_look:
                return

    def _record(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, kind, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            if kind & _EVENTS_WERE_LOST:
                self._is_complete = False
            else:
                self._opened.add(os.path.normpath(os.path.join(self._directories[watch], name)))
