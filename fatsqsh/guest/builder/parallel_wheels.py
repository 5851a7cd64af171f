"""Installs the source's wheels on all cores, with the same result as pip alone.

While pip installs their skeletons, their payloads are unzipped by the host and compiled here. Then
they are moved to where pip has put the skeletons. So it is still the image's pip that checks a
wheel, removes what it replaces, and writes scripts and records.
"""

from __future__ import annotations

import copy
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Sequence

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
from fatsqsh.guest.installing.packages import Python, Record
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
        if installer.uv:  # the image has no pip
            self.plain.perform(workspace)
            return
        python = installer.python
        settings = pip_settings(python, workspace.env)
        for name in _UNUSUAL_SETTINGS:
            if name in settings:
                raise Unusual(f"it is configured with {name}")
        with_skeletons = copy.copy(workspace)
        with_skeletons.tree = workspace.scratch / "skeletons"
        payloads = _divide(self.plain.wheels, workspace.tree, with_skeletons.tree, python)
        before = python.records()
        with ThreadPoolExecutor(1) as pool:
            preparing = pool.submit(_prepare, payloads, workspace)
            self.plain.perform(with_skeletons)
        preparing.result()
        installed = python.records() - before
        with Compiler(workspace.env, workspace.workers) as compiler:
            for payload in payloads:
                payload.move_into_place(installed, compiler)


class _Payload:
    def __init__(self, number: int, wheel: DividedWheel, skeleton: Path, likely_site: Path) -> None:
        self._directory = Path(PAYLOADS, str(number))
        self._wheel = wheel
        self._likely_site = likely_site
        self._skeleton_sha256 = sha256_of(skeleton)
        self._sha256 = ""

    def hash(self) -> None:
        self._sha256 = sha256_of(self._wheel.path)

    def compile(self, compiler: Compiler) -> None:
        for member in self._wheel.payload:
            name = member.filename
            if name.endswith(".py"):
                compiler.add(f"{self._directory}/{name}", f"{self._likely_site}/{name}")

    def move_into_place(self, installed: set[Record], compiler: Compiler) -> None:
        found = [one for one in installed if one.path.parent.name == self._wheel.dist_info]
        if len(found) != 1:
            raise Unusual(f"{self._wheel.dist_info} is not where Python looks")
        dist_info = found[0].path.parent
        _merge(self._directory, dist_info.parent)
        correct_origin(dist_info, self._skeleton_sha256, self._sha256)
        if dist_info.parent != self._likely_site:  # the bytecode names the wrong directory
            for source in found[0].sources():
                compiler.add(source)


def _divide(wheels: Sequence[Wheel], tree: Path, skeletons: Path, python: Python) -> list[_Payload]:
    """Write the skeletons, each at its wheel's place in a tree of their own."""
    divided = [DividedWheel(tree / wheel.path) for wheel in wheels]
    require_distinct_files(divided)
    purelib, platlib = python.site_directories
    payloads = []
    for number, wheel in enumerate(wheels):
        skeleton = skeletons / wheel.path
        divided[number].write_skeleton(skeleton)
        likely_site = Path(purelib if wheel.tag.endswith("-any") else platlib)
        payloads.append(_Payload(number, divided[number], skeleton, likely_site))
    return payloads


def _prepare(payloads: list[_Payload], workspace: Workspace) -> None:
    for payload in payloads:
        payload.hash()
    if not _wait_for_payloads():
        raise Unusual("they could not be unzipped")
    with Compiler(workspace.env, workspace.workers) as compiler:
        for payload in payloads:
            payload.compile(compiler)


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
