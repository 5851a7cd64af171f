"""Installs requirements, treating the source's wheels as already installed.

pip skips a URL or wheel file if the same version is installed, although a fork has different code.
Such requirements are reinstalled by force in a second call.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterable, Mapping, Sequence
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fatsqsh.guest.git_logins import GitLogins
from fatsqsh.guest.installers import Installer
from fatsqsh.guest.packages import InstalledRecord, read_origin, version_bounds_of
from fatsqsh.guest.requirements import (
    Directive,
    Flag,
    RequirementLine,
    Target,
    TargetKind,
    expand,
    is_direct,
    parse_target,
    render_requirements,
)
from fatsqsh.guest.steps import InstallRequirements, names_one_of
from fatsqsh.guest.wheels import Wheel, best_wheels, marker_holds
from fatsqsh.guest.workspace import Workspace


def install_requirements(action: InstallRequirements, installer: Installer, *options: str) -> None:
    """`options` are for the calls that resolve, such as --dry-run."""
    workspace = installer.workspace
    wheels = best_wheels(action.source_wheels)
    source_names = {wheel.name for wheel in wheels}
    groups = [
        [line for line in group if not names_one_of(line, source_names)] for group in action.groups
    ]
    groups.append(action.dependency_entries(wheels, marker_holds))
    logins = GitLogins(workspace.env)
    groups = [_without_git_logins(group, logins) for group in groups]
    workspace.env = logins.env
    for call in plan_calls(groups):
        installed = _call_installer(action, installer, call, wheels, options)
        if installer.keeps_equal_versions and "--dry-run" not in options:
            installed |= _install_skipped(action, installer, call, installed)
        _forget_secrets(installed, workspace)
        workspace.version_bounds += version_bounds_of(installed, source_names)


def _install_skipped(
    action: InstallRequirements,
    installer: Installer,
    call: list[RequirementLine],
    installed: set[InstalledRecord],
) -> set[InstalledRecord]:
    missing = _skipped_by_pip(call, installed, installer.workspace.env, action.args)
    if not missing:
        return set()
    options = [entry for entry in call if entry.target is None and _for_later_calls(entry)]
    return _call_installer(
        action, installer, options + missing, [], ["--force-reinstall", "--no-deps"]
    )


def _call_installer(
    action: InstallRequirements,
    installer: Installer,
    call: list[RequirementLine],
    wheels: list[Wheel],
    options: Sequence[str],
) -> set[InstalledRecord]:
    workspace = installer.workspace
    arguments = [*action.args, *options]
    line_origins = {}
    call = [entry for entry in call if entry.directive.flag not in installer.refused_flags]
    for flag, is_constraint in (("--requirement", False), ("--constraint", True)):
        entries = [entry for entry in call if entry.is_constraint == is_constraint]
        text = render_requirements(entries, workspace.source_dir, workspace.env)
        if text:
            file = str(workspace.write(f"{flag[2:]}s.txt", text))
            arguments += [flag, file]
            line_origins[file] = [entry.file or "the requested packages" for entry in entries]
    directory = workspace.source_dir / action.directory
    if not directory.is_dir():  # a shared step runs before the source is in place
        directory = workspace.scratch
    return installer.install(arguments, directory, wheels, line_origins)


def _without_git_logins(
    entries: Iterable[RequirementLine], logins: GitLogins
) -> list[RequirementLine]:
    stripped = []
    for entry in entries:
        directive = entry.directive._replace(value=logins.take_from(entry.directive.value))
        stripped.append(entry._replace(directive=directive))
    return stripped


def _forget_secrets(installed: Iterable[InstalledRecord], workspace: Workspace) -> None:
    """Remove secrets from direct_url.json, where a token may be part of the package's URL path."""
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


def plan_calls(groups: Sequence[Sequence[RequirementLine]]) -> list[list[RequirementLine]]:
    """Split the requirements into installer calls: a single call, unless there are hashes.

    One --hash makes pip require a hash for everything in the call. Each group then gets a separate
    call, which inherits the earlier groups' options and uses their pins as constraints.
    """
    entries = [entry for group in groups for entry in group]
    if not any(map(_requires_hashes, entries)):
        groups = [entries]
    calls = []
    inherited: list[RequirementLine] = []
    for group in groups:
        if any(map(_installs_something, group)):
            calls.append([*inherited, *group])
        inherited += filter(None, map(_for_later_calls, group))
    return calls


def _requires_hashes(entry: RequirementLine) -> bool:
    return entry.directive.has_hash or entry.directive.flag is Flag.REQUIRE_HASHES


def _installs_something(entry: RequirementLine) -> bool:
    flags = (Flag.REQUIREMENT, Flag.EDITABLE, Flag.INCLUDE, Flag.UNKNOWN)
    return entry.directive.flag in flags and not entry.is_constraint


def _for_later_calls(entry: RequirementLine) -> RequirementLine | None:
    target = entry.target
    if target is None:
        is_lasting = entry.directive.flag not in (Flag.REQUIRE_HASHES, Flag.INCLUDE, Flag.UNKNOWN)
        return entry if is_lasting else None
    if target.kind is not TargetKind.NAME:
        return None
    pin = Requirement(entry.directive.value)
    pin.extras = set()  # a constraint cannot have extras
    return RequirementLine(Directive(Flag.REQUIREMENT, str(pin)), is_constraint=True)


def _skipped_by_pip(
    call: Sequence[RequirementLine],
    installed: set[InstalledRecord],
    env: Mapping[str, str],
    args: Sequence[str],
) -> list[RequirementLine]:
    """The URLs and wheel files that pip skipped, in `call` or required by what it `installed`."""
    entries = list(call)
    if "--no-deps" not in args:
        entries += _required_by(record for record in installed if read_origin(record.path.parent))
    arrived = {record.name for record in installed}
    arrived |= {_bare_url(read_origin(record.path.parent).get("url", "")) for record in installed}
    missing = []
    for entry in filter(lambda entry: is_direct(entry, env), entries):
        target = parse_target(expand(entry.directive.value, env))
        if marker_holds(target.marker) and _name_or_bare_url(target) not in arrived:
            missing.append(entry)
    return list(dict.fromkeys(missing))


def _required_by(records: Iterable[InstalledRecord]) -> list[RequirementLine]:
    requirements = [
        requirement for record in sorted(records) for requirement in record.requirements()
    ]
    return [
        RequirementLine(Directive(Flag.REQUIREMENT, str(requirement)))
        for requirement in requirements
        if requirement.url
    ]


def _name_or_bare_url(target: Target) -> str:
    file_name = os.path.basename(urlsplit(target.location).path)
    if not target.name and file_name.endswith(".whl"):
        return canonicalize_name(file_name.partition("-")[0])
    return target.name or _bare_url(target.location)


def _bare_url(url: str) -> str:
    """The URL without its login, revision and query, which direct_url.json may omit."""
    parts = urlsplit(url)
    return f"{parts.hostname}/{unquote(parts.path).partition('@')[0]}"
