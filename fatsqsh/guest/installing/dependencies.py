"""The step that installs requirements, with the source's own wheels in view."""

from __future__ import annotations

from contextlib import suppress
from email.parser import HeaderParser
from typing import Callable, Iterable, NamedTuple, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fatsqsh.guest.installing.git_logins import GitLogins
from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.installing.packages import Record
from fatsqsh.guest.requirements.grammar import Directive, Flag
from fatsqsh.guest.requirements.reader import Entry
from fatsqsh.guest.requirements.targets import Kind, parse_target
from fatsqsh.guest.requirements.writer import render
from fatsqsh.guest.wheels import Wheel, choose, dependencies, holds, may_hold
from fatsqsh.guest.workspace import Workspace

# uv refuses these lines, and they change little: it is given wheels first in any case.
_NOT_FOR_UV = (Flag.PREFER_BINARY, Flag.USE_FEATURE)


class InstallRequirements(NamedTuple):
    groups: tuple[tuple[Entry, ...], ...]  # the files' entries, and the recipe's
    own: tuple[Wheel, ...] = ()  # the source's own packages. They satisfy whatever names them
    wanted: tuple[tuple[str, str], ...] = ()  # those whose dependencies count, each with an extra
    args: tuple[str, ...] = ()
    directory: str = "."  # where the installer runs, from the top of the source

    def own_requirements(self) -> list[object]:
        """Without the own packages' versions, which each commit changes: see `meets_demands`."""
        names = {wheel.name for wheel in self.own}
        return [
            (wheel.name, wheel.tag, [_unversioned(line, names) for line in wheel.requires])
            for wheel in self.own
        ]

    def possible_entries(self) -> list[Entry]:
        """All that it may install, whichever Python the image has."""
        return self.entries() + self._dependencies(self.own, may_hold)

    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group]

    def perform(self, workspace: Workspace) -> None:
        wheels = choose(self.own)
        own = {wheel.name for wheel in wheels}
        groups = [[one for one in group if not _names_one_of(one, own)] for group in self.groups]
        groups.append(self._dependencies(wheels, holds))
        logins = GitLogins(workspace.env)
        groups = [_without_git_logins(group, logins) for group in groups]
        workspace.env = logins.env
        installer = Installer(workspace)
        for call in plan_calls(groups):
            installed = self._install(installer, call, wheels)
            _forget_secrets(installed, workspace)
            workspace.demands += demands_of(installed, own)

    def _dependencies(
        self, wheels: Sequence[Wheel], applies: Callable[[str, str], bool]
    ) -> list[Entry]:
        """Those of the wanted packages, and of own packages that a line names."""
        names = {wheel.name for wheel in wheels}
        wanted = list(self.wanted)
        for entry in self.entries():
            target = entry.target
            if not target or entry.is_constraint or not _names_one_of(entry, names):
                continue
            if applies(target.marker, ""):
                wanted += [(target.name, extra) for extra in ("", *target.extras)]
        lines = dependencies(wheels, wanted, applies)
        return [Entry(Directive(Flag.REQUIREMENT, line)) for line in lines]

    def _install(self, installer: Installer, call: list[Entry], wheels: list[Wheel]) -> set[Record]:
        workspace = installer.workspace
        arguments = list(self.args)
        if installer.uv:
            call = [entry for entry in call if entry.directive.flag not in _NOT_FOR_UV]
        for flag, is_constraint in (("--requirement", False), ("--constraint", True)):
            entries = [entry for entry in call if entry.is_constraint == is_constraint]
            text = render(entries, workspace.source_dir, workspace.env)
            if text:
                arguments += [flag, str(workspace.write(f"{flag[2:]}s.txt", text))]
        directory = workspace.source_dir / self.directory
        if not directory.is_dir():  # a shared step runs before the source is in place
            directory = workspace.scratch
        return installer.install(arguments, directory, wheels)


def _without_git_logins(entries: Iterable[Entry], logins: GitLogins) -> list[Entry]:
    stripped = []
    for entry in entries:
        directive = entry.directive._replace(value=logins.take_from(entry.directive.value))
        stripped.append(entry._replace(directive=directive))
    return stripped


def _forget_secrets(installed: Iterable[Record], workspace: Workspace) -> None:
    """An installer records a package's URL, and a token may be a directory of that."""
    for name in workspace.install.secrets:
        value = workspace.env.get(name)
        if not value:
            continue
        for record in installed:
            origin = record.path.with_name("direct_url.json")
            with suppress(FileNotFoundError):
                text = origin.read_text("utf-8")
                if f"/{value}/" in text:
                    origin.write_text(text.replace(f"/{value}/", f"/${{{name}}}/"), "utf-8")


def plan_calls(groups: Sequence[Sequence[Entry]]) -> list[list[Entry]]:
    """The calls of the installer: one, unless there are hashes.

    One --hash makes pip demand a hash for everything in its call. So each group is then a call of
    its own, which inherits the earlier ones' options, and holds to their pins as constraints.
    """
    entries = [entry for group in groups for entry in group]
    if not any(map(_demands_hashes, entries)):
        groups = [entries]
    calls = []
    inherited: list[Entry] = []
    for group in groups:
        if any(map(_installs_something, group)):
            calls.append([*inherited, *group])
        inherited += filter(None, map(_for_later_calls, group))
    return calls


def _demands_hashes(entry: Entry) -> bool:
    return entry.directive.has_hash or entry.directive.flag is Flag.REQUIRE_HASHES


def _installs_something(entry: Entry) -> bool:
    flags = (Flag.REQUIREMENT, Flag.EDITABLE, Flag.INCLUDE, Flag.UNKNOWN)
    return entry.directive.flag in flags and not entry.is_constraint


def _for_later_calls(entry: Entry) -> Entry | None:
    target = entry.target
    if target is None:
        is_lasting = entry.directive.flag not in (Flag.REQUIRE_HASHES, Flag.INCLUDE, Flag.UNKNOWN)
        return entry if is_lasting else None
    if target.kind is not Kind.NAME:
        return None
    pin = Requirement(entry.directive.value)
    pin.extras = set()  # a constraint cannot have any
    return Entry(Directive(Flag.REQUIREMENT, str(pin)), is_constraint=True)


def _names_one_of(entry: Entry, names: set[str]) -> bool:
    target = entry.target
    return target is not None and target.kind is Kind.NAME and target.name in names


def _unversioned(line: str, own: set[str]) -> object:
    target = parse_target(line)
    return (target.name, target.extras, target.marker) if target.name in own else line


def demands_of(installed: Iterable[Record], own: set[str]) -> list[str]:
    """The versions that newly installed packages ask of the source's own wheels."""
    demands = []
    for record in installed if own else ():
        text = record.path.with_name("METADATA").read_text("utf-8", "replace")
        headers = text.partition("\n\n")[0]  # the description is most of the file
        for line in HeaderParser().parsestr(headers).get_all("Requires-Dist", []):
            try:
                requirement = Requirement(line)
            except InvalidRequirement:
                continue
            name = canonicalize_name(requirement.name)
            if name in own and requirement.specifier and holds(str(requirement.marker or "")):
                demands.append(f"{name}{requirement.specifier}")
    return demands


def meets_demands(wheels: Iterable[Wheel], demands: Iterable[str]) -> bool:
    """Whether a layer that was resolved beside other versions of `wheels` suits these too."""
    versions = {wheel.name: wheel.version for wheel in wheels}
    for requirement in map(Requirement, demands):
        version = versions.get(requirement.name, "")
        if not requirement.specifier.contains(version, prereleases=True):
            return False
    return True
