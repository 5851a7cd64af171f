"""Resolves a step's requirements, and amends an earlier layer so it has the wanted packages.

The container's root includes the earlier layer. The mount at ROOT_WITHOUT_LAYER lacks that layer,
and so shows what a fresh install would start from.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable, Iterable, Mapping, Sequence

from fatsqsh.core.build_records import Resolved
from fatsqsh.core.causes import InstallError
from fatsqsh.core.constants import PIP_CACHE, ROOT_WITHOUT_LAYER, WHEELS_HAVE_EXPIRED
from fatsqsh.guest.dependencies import install_requirements, plan_calls
from fatsqsh.guest.installers import Installer, choose_installer, read_pip_report
from fatsqsh.guest.packages import (
    Distribution,
    Python,
    ask_python,
    read_record,
    set_requested,
    version_bounds_of,
)
from fatsqsh.guest.pip_launcher import BUILD_REPORTS_VARIABLE
from fatsqsh.guest.requirements import Directive, Flag, RequirementLine
from fatsqsh.guest.steps import (
    Amend,
    InstallAndReport,
    InstallRequirements,
    PackageDifference,
    Resolve,
)
from fatsqsh.guest.workspace import Workspace

# These options only affect which packages are chosen. Others may change where or how they install.
_CHOOSING_OPTION = re.compile(
    r"--(pre|no-deps|no-index|(extra-)?index-url|trusted-host|(only|no|prefer)-binary"
    r"|no-build-isolation|no-cache-dir|config-settings|upgrade|upgrade-strategy)(=.*)?|-[iCU]"
)


_WHEELS = Path(PIP_CACHE, "wheels")
# For the requirements of each build environment, one to a line: the files that they resolved to.
_RECORD = _WHEELS / "build-requirements.json"


def resolve_or_amend(action: Resolve | InstallAndReport | Amend, workspace: Workspace) -> None:
    """Where the installer cannot name the packages, `workspace.resolved` stays None."""
    if isinstance(action, Amend):
        amend(action, workspace)
        return
    workspace.env.pop("PIP_NO_CACHE_DIR", None)
    workspace.env["PIP_CACHE_DIR"] = PIP_CACHE
    installer = choose_installer(workspace, action.requirements.entries())
    drop_outdated_wheels(action.requirements, workspace)
    if _can_report(action.requirements, installer):
        observe_builds(workspace)
        options = ["--dry-run"] if isinstance(action, Resolve) else []
        packages = install_and_report(action.requirements, installer, *options)
        workspace.resolved = packages and with_build_requirements(packages, workspace)
    elif isinstance(action, InstallAndReport):
        install_requirements(action.requirements, installer)


def _can_report(requirements: InstallRequirements, installer: Installer) -> bool:
    options = [word for word in requirements.args if word.startswith("-")]
    if not all(map(_CHOOSING_OPTION.fullmatch, options)):
        return False
    has_hashes = any(entry.directive.has_hash for entry in requirements.entries())
    if has_hashes and (requirements.wanted or len(plan_calls(requirements.groups)) > 1):
        return False
    return installer.can_report(options, has_hashes)


def install_and_report(
    requirements: InstallRequirements, installer: Installer, *options: str
) -> list[Resolved] | None:
    """The packages that the installer adds. None if its report cannot be read."""
    return installer.report(partial(install_requirements, requirements, installer, *options))


class Inexact(Exception):
    """Amending might give a different result than a fresh install. The message says why."""


def amend(action: Amend, workspace: Workspace) -> None:
    try:
        _Amendment(action.requirements, action.difference, workspace).apply()
    except Inexact as why:
        workspace.why_inexact = str(why)
        return
    workspace.resolved = list(action.difference.wanted)


class _Amendment:
    def __init__(
        self, requirements: InstallRequirements, difference: PackageDifference, workspace: Workspace
    ) -> None:
        self.requirements = requirements
        self.difference = difference
        self.workspace = workspace
        self.python = ask_python(workspace.env)
        self.sites = {os.path.realpath(site) for site in self.python.site_directories}
        self.installed = self.python.distributions()
        self.base_packages = _installed_without_layer(self.python, self.sites)
        self.wanted = {package.name for package in difference.wanted}
        self.owners: dict[str, str] = {}  # file path to package name, for packages that stay

    def apply(self) -> None:
        for name in self.wanted - self.difference.names:
            self.owners.update(dict.fromkeys(_files_of(name, self.installed), name))
        self._remove()
        if self.difference.added:
            self._add()
        for package in self.difference.added + self.difference.relabelled:
            set_requested(self.installed[package.name].path, package.is_requested)
        wanted_paths = {self.installed[name].path for name in self.wanted}
        records = [record for record in self.python.records() if record.path.parent in wanted_paths]
        source_names = {wheel.name for wheel in self.requirements.source_wheels}
        self.workspace.version_bounds = version_bounds_of(records, source_names)

    def _remove(self) -> None:
        files: set[str] = set()
        for package in self.difference.removed:
            if package.name in self.base_packages and package.name not in self.wanted:
                raise Inexact(f"the base's {package.name} has to come back")
            files |= self._unshared_files(package.name)
        _remove_files(files, self._is_kept)

    def _add(self) -> None:
        added = self.difference.added
        pins = [
            RequirementLine(Directive(Flag.REQUIREMENT, f"{one.name}=={one.version}"))
            for one in added
        ]
        lines = (*_option_lines(self.requirements.entries()), *pins)
        only_these = self.requirements._replace(groups=(lines,), wanted=())
        installer = choose_installer(self.workspace, only_these.entries())
        got = install_and_report(only_these, installer, "--no-deps")
        mismatch = PackageDifference.between(added, got or ())
        if mismatch.names:
            raise Inexact(f"the installer changed its mind about {min(mismatch.names)}")
        self.installed = self.python.distributions()
        for package in added:
            files = self._unshared_files(package.name)
            self.owners.update(dict.fromkeys(files, package.name))

    def _unshared_files(self, name: str) -> set[str]:
        """The package's files. Raises Inexact for a shared file, which depends on install order."""
        files = _files_of(name, self.installed)
        replaced: set[str] = set()
        if name in self.base_packages:
            replaced = _files_of(name, self.base_packages, ROOT_WITHOUT_LAYER)
        for file in sorted(files | replaced):
            if file in self.owners:
                raise Inexact(f"{name} and {self.owners[file]} both ship {file}")
            if file not in replaced and os.path.lexists(ROOT_WITHOUT_LAYER + file):
                raise Inexact(f"{name} ships {file}, which the base has too")
        return files

    def _is_kept(self, directory: Path) -> bool:
        """Keep site directories and those empty in the base. pip would remove any other."""
        if str(directory) in self.sites:
            return True
        in_base = f"{ROOT_WITHOUT_LAYER}{directory}"
        return os.path.isdir(in_base) and not os.listdir(in_base)


def _installed_without_layer(python: Python, sites: Iterable[str]) -> dict[str, Distribution]:
    """The base's packages in `sites`. An installer removes these, but only shadows any others."""
    places = [ROOT_WITHOUT_LAYER + site for site in sites]
    return python._replace(search_path=places, site_directories=places).distributions()


def _files_of(name: str, distributions: Mapping[str, Distribution], root: str = "") -> set[str]:
    """The files of a package that is installed under `root`, as absolute paths without `root`."""
    try:
        dist_info = distributions[name].path
        rows = read_record(dist_info)
    except (KeyError, FileNotFoundError):
        raise Inexact(f"{name} has no list of its files") from None
    site = os.path.realpath(str(dist_info.parent)[len(root) :])
    paths = [row[0] if row[0].startswith("/") else f"{site}/{row[0]}" for row in rows]
    return set(map(os.path.normpath, paths))


def _option_lines(entries: Iterable[RequirementLine]) -> list[RequirementLine]:
    """The option lines, less --require-hashes: resolving checked the hashes of these same files."""
    options = [entry for entry in entries if entry.target is None]
    return [entry for entry in options if entry.directive.flag is not Flag.REQUIRE_HASHES]


def _remove_files(files: Iterable[str], is_kept: Callable[[Path], bool]) -> None:
    """Remove the files, their bytecode, and each directory left empty unless it `is_kept`."""
    directories: set[Path] = set()
    for path in map(Path, files):
        path.unlink(missing_ok=True)
        directories.update(path.parents)
        if path.suffix == ".py":
            cache = path.with_name("__pycache__")
            directories.add(cache)
            for bytecode in cache.glob(f"{glob.escape(path.stem)}.*.pyc"):
                bytecode.unlink()
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):  # not empty
            if not is_kept(directory):
                directory.rmdir()


def drop_outdated_wheels(step: InstallRequirements, workspace: Workspace) -> None:
    """Once the kept wheels have expired, they stay only if pip would compile them as before."""
    expired = Path(PIP_CACHE, WHEELS_HAVE_EXPIRED)
    if not expired.exists():
        return
    expired.unlink()
    for lines, files in _recorded().items():
        if _resolve(lines.splitlines(), step, workspace) != files:
            workspace.notes.append("compiling again, since build requirements have changed")
            shutil.rmtree(_WHEELS)
            return


def _resolve(
    lines: Sequence[str], step: InstallRequirements, workspace: Workspace
) -> list[str] | None:
    """The files for `lines`. Like pip's builds, use the step's indexes but not its constraints."""
    entries = [entry for entry in step.options_for_builds() if not entry.is_constraint]
    entries += [RequirementLine(Directive(Flag.REQUIREMENT, line)) for line in lines]
    args = tuple(arg for arg in step.args if arg != "--no-deps")
    action = InstallRequirements((tuple(entries),), args=args, directory=step.directory)
    report = workspace.scratch / "build-report.json"
    try:
        installer = choose_installer(workspace, action.entries())
        install_requirements(
            action, installer, "--dry-run", "--ignore-installed", f"--report={report}"
        )
    except InstallError:
        return None
    return _files_in(report)


def observe_builds(workspace: Workspace) -> None:
    """Have pip report the packages with which it compiles each source package.

    A compiled wheel depends on them, as on the numpy or torch whose headers it saw. pip's own cache
    of wheels ignores that.
    """
    reports = workspace.scratch / "build-reports"
    reports.mkdir(exist_ok=True)
    workspace.env[BUILD_REPORTS_VARIABLE] = str(reports)


def with_build_requirements(packages: list[Resolved], workspace: Workspace) -> list[Resolved]:
    """Record the observed builds, and count all recorded ones in each source package's `file`.

    A layer that was compiled with other build requirements then counts as different.
    """
    record = _recorded()
    for lines in Path(workspace.env[BUILD_REPORTS_VARIABLE]).glob("*.txt"):
        record[lines.read_text("utf-8")] = _files_in(lines.with_suffix(".json"))
    if not record:
        return packages
    text = json.dumps(record, sort_keys=True)
    _WHEELS.mkdir(exist_ok=True)
    _RECORD.write_text(text)
    suffix = hashlib.sha256(text.encode()).hexdigest()[:8]
    return [one if one.is_plain_wheel else replace(one, file=one.file + suffix) for one in packages]


def _recorded() -> dict[str, list[str]]:
    return dict(json.loads(_RECORD.read_text())) if _RECORD.exists() else {}


def _files_in(report: Path) -> list[str]:
    return [package.file for package in read_pip_report(report) or ()]
