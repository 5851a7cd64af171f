"""Records the packages with which pip compiles source packages, each in an isolated environment.

A compiled wheel depends on them, as on the numpy or torch whose headers it saw. pip's own cache of
wheels ignores that.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from fatsqsh.core.build_records import Resolved
from fatsqsh.core.causes import InstallError
from fatsqsh.core.constants import PIP_CACHE, WHEELS_HAVE_EXPIRED
from fatsqsh.guest.dependencies import install_requirements
from fatsqsh.guest.installers import read_pip_report
from fatsqsh.guest.pip_launcher import BUILD_REPORTS_VARIABLE
from fatsqsh.guest.requirements import Directive, Flag, RequirementLine
from fatsqsh.guest.steps import InstallRequirements
from fatsqsh.guest.workspace import Workspace

_WHEELS = Path(PIP_CACHE, "wheels")
# For the requirements of each build environment, one to a line: the files that they resolved to.
_RECORD = _WHEELS / "build-requirements.json"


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
        install_requirements(
            action, workspace, "--dry-run", "--ignore-installed", f"--report={report}"
        )
    except InstallError:
        return None
    return _files_in(report)


def observe_builds(workspace: Workspace) -> None:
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
