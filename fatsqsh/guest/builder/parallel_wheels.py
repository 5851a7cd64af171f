"""Installs the source's wheels on all cores, with the same result as pip alone.

While pip starts and installs their skeletons, their payloads are unzipped and compiled in a
directory of their own. Then they are moved to where pip has put the skeletons. So it is still the
image's pip that checks a wheel, removes what it replaces, and writes scripts and records.
"""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile, ZipInfo

from fatsqsh.guest.builder.payload import (
    DividedWheel,
    Unusual,
    correct_origin,
    require_distinct_files,
    sha256_of,
)
from fatsqsh.guest.common import HOME_IN_IMAGE
from fatsqsh.guest.errors import InstallError
from fatsqsh.guest.groups import Group
from fatsqsh.guest.installing.bytecode import Compiler
from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.installing.packages import Python, Record
from fatsqsh.guest.installing.uv import pip_settings
from fatsqsh.guest.steps import InstallWheels
from fatsqsh.guest.wheels import Wheel, choose
from fatsqsh.guest.workspace import Workspace

# With these, pip installs somewhere else, or may hold a wheel to its checksum.
_UNUSUAL_SETTINGS = ("target", "prefix", "root", "python", "require-hashes")
_LARGE_FILE = 8 << 20
_FILES_IN_A_BATCH = 32


def with_parallel_wheels(group: Group) -> Group:
    steps = []
    for step in group.steps:
        if isinstance(step.action, InstallWheels):
            step = step._replace(action=InstallWheelsInParallel(step.action))
        steps.append(step)
    return group._replace(steps=tuple(steps))


class InstallWheelsInParallel(NamedTuple):
    plain: InstallWheels

    def perform(self, workspace: Workspace) -> None:
        installer = Installer(workspace, may_fetch_uv=False)
        if installer.uv:  # it uses all cores by itself
            self.plain.perform(workspace)
            return
        try:
            self._perform(workspace, installer.python)
        except InstallError:
            raise
        except Exception as error:  # if the wheel or the disk is at fault, pip will say so
            print(f"fatsqsh: leaving the wheels to pip: {error}", flush=True)
            self.plain.perform(workspace)

    def _perform(self, workspace: Workspace, python: Python) -> None:
        settings = pip_settings(python, workspace.env)
        for name in _UNUSUAL_SETTINGS:
            if name in settings:
                raise Unusual(f"it is configured with {name}")
        with_skeletons = copy.copy(workspace)
        with_skeletons.tree = workspace.scratch / "skeletons"
        before = python.records()
        with ExitStack() as cleanup:
            payloads = []
            for wheel in choose(self.plain.wheels):
                payloads.append(_Payload(wheel, workspace.tree, python, cleanup))
            require_distinct_files([payload.wheel for payload in payloads])
            for payload in payloads:
                payload.write_skeleton(with_skeletons.tree)
            with _unzipping(payloads, workspace):
                self.plain.perform(with_skeletons)
            installed = python.records() - before
            with Compiler(workspace.env, workspace.workers) as compiler:
                for payload in payloads:
                    payload.move_into_place(installed, compiler)


class _Payload:
    def __init__(self, wheel: Wheel, tree: Path, python: Python, cleanup: ExitStack) -> None:
        self._relative_path = wheel.path
        path = tree / wheel.path
        self.wheel = DividedWheel(path, cleanup.enter_context(ZipFile(path)))
        purelib, platlib = python.site_directories
        self._likely_site = Path(purelib if wheel.tag.endswith("-any") else platlib)
        # Directories that are made within the site directory inherit its setgid bit, as pip's do.
        parent = self._likely_site
        if not parent.is_dir():
            parent = Path(HOME_IN_IMAGE)
        self._directory = tempfile.mkdtemp(prefix=".fatsqsh-", dir=parent)
        cleanup.callback(shutil.rmtree, self._directory)
        self._skeleton_sha256 = ""
        self._sha256 = ""

    def write_skeleton(self, tree: Path) -> None:
        self.wheel.write_skeleton(tree / self._relative_path)
        self._skeleton_sha256 = sha256_of(tree / self._relative_path)

    def hash(self) -> None:
        self._sha256 = sha256_of(self.wheel.path)

    def unzip(self, members: list[ZipInfo], compiler: Compiler) -> None:
        paths = [f"{self._directory}/{member.filename}" for member in members]
        for directory in set(map(os.path.dirname, paths)):
            os.makedirs(directory, exist_ok=True)
        for member in members:
            path = f"{self._directory}/{member.filename}"
            self.wheel.unzip(member, path)
            if path.endswith(".py"):
                compiler.add(path, f"{self._likely_site}/{member.filename}")

    def move_into_place(self, installed: set[Record], compiler: Compiler) -> None:
        found = [one for one in installed if one.path.parent.name == self.wheel.dist_info]
        if len(found) != 1:
            raise Unusual(f"{self.wheel.dist_info} is not where Python looks")
        dist_info = found[0].path.parent
        _merge(Path(self._directory), dist_info.parent)
        correct_origin(dist_info, self._skeleton_sha256, self._sha256)
        if dist_info.parent != self._likely_site:  # the bytecode names the wrong directory
            for source in found[0].sources():
                compiler.add(source)


@contextmanager
def _unzipping(payloads: list[_Payload], workspace: Workspace) -> Iterator[None]:
    """The work goes on during the block, whose end waits for it."""
    with ExitStack() as cleanup:
        compiler = cleanup.enter_context(Compiler(workspace.env, workspace.workers))
        pool = cleanup.enter_context(ThreadPoolExecutor(workspace.workers))
        batches = []
        for payload in payloads:
            members = payload.wheel.payload
            # Bytecode that a wheel ships comes first, so that the compiler's replaces it.
            payload.unzip([one for one in members if _is_bytecode(one)], compiler)
            for batch in _batches([one for one in members if not _is_bytecode(one)]):
                batches.append((payload, batch))
        batches.sort(key=lambda pair: _urgency(pair[1][0]), reverse=True)
        futures: list[Future[None]] = []
        for payload, batch in batches:
            futures.append(pool.submit(payload.unzip, batch, compiler))
        futures += [pool.submit(payload.hash) for payload in payloads]
        for future in futures:
            cleanup.callback(future.cancel)
        yield
        for future in futures:
            future.result()


def _is_bytecode(member: ZipInfo) -> bool:
    return member.filename.endswith(".pyc")


def _urgency(member: ZipInfo) -> tuple[int, bool]:
    """A large file keeps one core busy for long, and a source has yet to be compiled."""
    return member.file_size // _LARGE_FILE, member.filename.endswith(".py")


def _batches(members: list[ZipInfo]) -> list[list[ZipInfo]]:
    batches = [[member] for member in members if member.file_size >= _LARGE_FILE]
    small = [member for member in members if member.file_size < _LARGE_FILE]
    small.sort(key=_urgency, reverse=True)
    for start in range(0, len(small), _FILES_IN_A_BATCH):
        batches.append(small[start : start + _FILES_IN_A_BATCH])
    return batches


def _merge(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        place = target / path.name
        if path.is_dir() and place.is_dir():
            _merge(path, place)
            continue
        if os.path.lexists(place):
            if path.is_dir() or place.is_dir():
                raise Unusual(f"{place} is in the way")
            place.unlink()
        shutil.move(str(path), place)
