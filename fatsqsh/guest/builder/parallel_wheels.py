"""Installs the source's wheels on all cores, with the same result as pip alone.

The host unzips their payloads, while pip installs their skeletons. The payloads are then moved to
where pip has put the skeletons, and compiled. So it is still the image's pip that checks a wheel,
removes what it replaces, and writes scripts and records.
"""

from __future__ import annotations

import copy
import os
import shutil
import stat
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Sequence
from zipfile import ZipFile

from fatsqsh.guest.builder.payload import (
    DividedWheel,
    Unusual,
    correct_origin,
    require_distinct_files,
    sha256_of,
)
from fatsqsh.guest.common import HOME_IN_IMAGE, HOST_MOUNT_DIR
from fatsqsh.guest.errors import InstallError
from fatsqsh.guest.groups import Group
from fatsqsh.guest.installing.bytecode import Compiler
from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.installing.packages import Record
from fatsqsh.guest.installing.uv import pip_settings
from fatsqsh.guest.steps import InstallWheels
from fatsqsh.guest.wheels import Wheel
from fatsqsh.guest.workspace import Workspace

PAYLOADS = f"{HOME_IN_IMAGE}-payloads"  # with a directory for each wheel: 0, 1 and so on
NEWS_DIRECTORY = f"{HOST_MOUNT_DIR}/news"
PENDING_FILE = "pending"  # it goes once PAYLOADS is there, or the host has given up

# With these, pip installs somewhere else, or may hold a wheel to its checksum.
_UNUSUAL_SETTINGS = ("target", "prefix", "root", "python", "require-hashes")
_POLL_SECONDS = 0.01


def installs_wheels(group: Group) -> bool:
    return any(isinstance(step.action, InstallWheels) for step in group.steps)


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
        try:
            self._perform(workspace)
        except InstallError:
            raise
        except Exception as error:  # if the wheel or the disk is at fault, pip will say so
            print(f"fatsqsh: leaving the wheels to pip: {error}", flush=True)
            self.plain.perform(workspace)
        if _wait_for_payloads():
            shutil.rmtree(PAYLOADS)

    def _perform(self, workspace: Workspace) -> None:
        installer = Installer(workspace, may_fetch_uv=False)
        if installer.uv:
            raise Unusual("there is none, and uv takes its place")
        settings = pip_settings(installer.python, workspace.env)
        for name in _UNUSUAL_SETTINGS:
            if name in settings:
                raise Unusual(f"it is configured with {name}")
        with_skeletons = copy.copy(workspace)
        with_skeletons.tree = workspace.scratch / "skeletons"
        skeletons = _write_skeletons(self.plain.wheels, workspace.tree, with_skeletons.tree)
        before = installer.python.records()
        self.plain.perform(with_skeletons)
        installed = installer.python.records() - before
        records = [_record_of(skeleton, installed) for skeleton in skeletons]
        for skeleton, record in zip(skeletons, records):
            path = skeleton.wheel.path
            of_skeleton = sha256_of(with_skeletons.tree / path)
            correct_origin(record.path.parent, of_skeleton, sha256_of(workspace.tree / path))
        if not _wait_for_payloads():
            raise Unusual("they could not be unzipped")
        for number, record in enumerate(records):
            _merge(Path(PAYLOADS, str(number)), record.path.parent.parent)
        with Compiler(workspace.env, workspace.workers) as compiler:
            for record in records:
                for source in record.sources():
                    compiler.add(source)


class _Skeleton(NamedTuple):
    wheel: Wheel
    dist_info: str


def _write_skeletons(wheels: Sequence[Wheel], tree: Path, new_tree: Path) -> list[_Skeleton]:
    with ExitStack() as cleanup:
        divided = {}
        for wheel in wheels:
            path = tree / wheel.path
            divided[wheel] = DividedWheel(path, cleanup.enter_context(ZipFile(path)))
        require_distinct_files(list(divided.values()))
        for wheel, parts in divided.items():
            parts.write_skeleton(new_tree / wheel.path)
        return [_Skeleton(wheel, parts.dist_info) for wheel, parts in divided.items()]


def _record_of(skeleton: _Skeleton, installed: set[Record]) -> Record:
    found = [one for one in installed if one.path.parent.name == skeleton.dist_info]
    if len(found) != 1:
        raise Unusual(f"{skeleton.dist_info} is not where Python looks")
    return found[0]


def _wait_for_payloads() -> bool:
    """Whether they have come."""
    while os.path.exists(f"{NEWS_DIRECTORY}/{PENDING_FILE}"):
        time.sleep(_POLL_SECONDS)
    return os.path.isdir(PAYLOADS)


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
        if target.stat().st_mode & stat.S_ISGID:
            _inherit_setgid(place)


def _inherit_setgid(top: Path) -> None:
    """As the directories would have, had pip made them there."""
    for directory, _, _ in os.walk(top):
        os.chmod(directory, os.stat(directory).st_mode | stat.S_ISGID)
