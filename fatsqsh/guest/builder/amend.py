"""Turns an earlier layer's packages into the wanted ones, exactly as a first install leaves them.

The container's root holds the earlier layer. The root without it is mounted at BELOW, which shows
what a first install would have started from.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple

from fatsqsh.guest.builder.difference import Difference
from fatsqsh.guest.builder.ownership import owned_files, remove_files, set_requested
from fatsqsh.guest.builder.resolving import run_and_tell
from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.installing.dependencies import InstallRequirements, demands_of
from fatsqsh.guest.installing.packages import Distribution, Python, ask_python
from fatsqsh.guest.requirements.grammar import Directive, Flag
from fatsqsh.guest.requirements.reader import Entry
from fatsqsh.guest.workspace import Workspace

BELOW = f"{HOST_MOUNT_DIR}/below"


class Inexact(Exception):
    """The result might differ from a first install's, for the reason given."""


class Amend(NamedTuple):
    """If it gives up, `workspace.resolved` stays None, and its root must be thrown away."""

    requirements: InstallRequirements
    difference: Difference

    def perform(self, workspace: Workspace) -> None:
        try:
            _Amendment(self.requirements, self.difference, workspace).carry_out()
        except Inexact as why:
            workspace.why_inexact = str(why)
            return
        workspace.resolved = list(self.difference.wanted)


class _Amendment:
    def __init__(
        self, requirements: InstallRequirements, difference: Difference, workspace: Workspace
    ) -> None:
        self.requirements = requirements
        self.difference = difference
        self.workspace = workspace
        self.python = ask_python(workspace.env)
        self.sites = {os.path.realpath(site) for site in self.python.site_directories}
        self.installed = self.python.distributions()
        self.of_the_base = _installed_below(self.python, self.sites)
        self.wanted = {package.name for package in difference.wanted}
        self.owners: dict[str, str] = {}  # for each file of the packages that stay, its package

    def carry_out(self) -> None:
        for name in self.wanted - self.difference.names:
            self.owners.update(dict.fromkeys(_files_of(name, self.installed), name))
        self._remove()
        if self.difference.added:
            self._add()
        for package in self.difference.added + self.difference.relabelled:
            set_requested(self.installed[package.name], package.is_requested)
        ours = {self.installed[name].path for name in self.wanted}
        records = [record for record in self.python.records() if record.path.parent in ours]
        own = {wheel.name for wheel in self.requirements.own}
        self.workspace.demands = demands_of(records, own)

    def _remove(self) -> None:
        files: set[str] = set()
        for package in self.difference.removed:
            if package.name in self.of_the_base and package.name not in self.wanted:
                raise Inexact(f"the base's {package.name} has to come back")
            files |= self._unshared_files(package.name)
        remove_files(files, self._is_kept)

    def _add(self) -> None:
        added = self.difference.added
        pins = [Entry(Directive(Flag.REQUIREMENT, f"{one.name}=={one.version}")) for one in added]
        lines = (*_option_lines(self.requirements.entries()), *pins)
        only_these = self.requirements._replace(groups=(lines,), wanted=())
        got = run_and_tell(only_these, self.workspace, "--no-deps")
        surprise = Difference.between(added, got or ())
        if surprise.names:
            raise Inexact(f"the installer changed its mind about {min(surprise.names)}")
        self.installed = self.python.distributions()
        for package in added:
            files = self._unshared_files(package.name)
            self.owners.update(dict.fromkeys(files, package.name))

    def _unshared_files(self, name: str) -> set[str]:
        """Of two packages with one file the later wins, and removing either takes the file."""
        files = _files_of(name, self.installed)
        replaced: set[str] = set()
        if name in self.of_the_base:
            replaced = _files_of(name, self.of_the_base, BELOW)
        for file in sorted(files | replaced):
            if file in self.owners:
                raise Inexact(f"{name} and {self.owners[file]} both ship {file}")
            if file not in replaced and os.path.lexists(BELOW + file):
                raise Inexact(f"{name} ships {file}, which the base has too")
        return files

    def _is_kept(self, directory: Path) -> bool:
        """One that had files below, and has none left, went when pip removed their package."""
        if str(directory) in self.sites:
            return True
        below = f"{BELOW}{directory}"
        return os.path.isdir(below) and not os.listdir(below)


def _installed_below(python: Python, sites: Iterable[str]) -> dict[str, Distribution]:
    """Those that an installer would remove. One in another directory it only shadows."""
    places = [BELOW + site for site in sites]
    return python._replace(search_path=places, site_directories=places).distributions()


def _files_of(name: str, distributions: Mapping[str, Distribution], root: str = "") -> set[str]:
    try:
        return owned_files(distributions[name], root)
    except (KeyError, FileNotFoundError):
        raise Inexact(f"{name} has no list of its files") from None


def _option_lines(entries: Iterable[Entry]) -> list[Entry]:
    """Hashes were checked when the step was resolved, and the same files are demanded here."""
    options = [entry for entry in entries if entry.target is None]
    return [entry for entry in options if entry.directive.flag is not Flag.REQUIRE_HASHES]
