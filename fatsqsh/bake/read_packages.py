"""Reads `--package` and `--requirements` into requirement lines to add to the recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fatsqsh.core.causes import InstallError
from fatsqsh.core.context import hide_passwords
from fatsqsh.core.errors import UsageError
from fatsqsh.core.recipe import Additions
from fatsqsh.core.request import Checkout
from fatsqsh.guest.projects import read_toml
from fatsqsh.guest.requirements import VARIABLE, Directive, Flag, RequirementLine, TargetKind
from fatsqsh.plan.requirement_files import RequirementsReader, parse_line
from fatsqsh.plan.unfollowed import ignored_settings

_URL = re.compile(r"[A-Za-z][\w+.-]*:")
_INCLUDE_FLAGS = (Flag.INCLUDE, Flag.CONSTRAIN)


def read_packages(
    specs: Sequence[str], files: Sequence[str], has_source: bool, checkout: Checkout | None
) -> Additions:
    entries = []
    for file in files:
        entries += _read_file(file)
    for spec in specs:
        entries.append(_read_spec(spec))
    packages = []
    constraints = []
    for entry in entries:
        hide_passwords(entry.directive.value)
        entry = _rebase_find_links(entry, checkout)
        _check_path(entry, has_source, checkout)
        if entry.is_constraint:
            constraints.append(str(entry.directive))
        else:
            packages.append(str(entry.directive))
    return Additions(packages=packages, constraints=constraints)


def _read_file(file: str) -> list[RequirementLine]:
    path = Path(os.path.abspath(file))
    if not path.is_file() and not path.is_fifo():
        raise UsageError(f"--requirements: {file} does not exist or is not a file")
    try:
        if path.name == "pyproject.toml":
            return _read_project(path)
        return RequirementsReader(Path("/")).read_file(path)
    except OSError as error:
        message = f"--requirements: cannot read {error.filename}: {error.strerror}"
        raise UsageError(message) from None
    except InstallError as error:
        raise UsageError(f"--requirements: {error}") from None


def _read_project(pyproject: Path) -> list[RequirementLine]:
    """A project's dependencies, without its extras and without the project itself."""
    project = read_toml(pyproject).get("project")
    lines = project.get("dependencies") if isinstance(project, dict) else None
    if not isinstance(lines, list):
        advice = "pass the project's directory as --source"
        raise UsageError(f"--requirements: {pyproject} lists no [project] dependencies; {advice}")
    for setting, _ in ignored_settings(pyproject.parent):
        advice = "pass the project's directory as --source, or export its requirements"
        raise UsageError(f"--requirements: {setting} would not be followed; {advice}")
    return RequirementsReader(Path("/")).read_lines(map(str, lines))


def _read_spec(spec: str) -> RequirementLine:
    hide_passwords(spec)
    directives = parse_line(spec)
    if len(directives) == 1 and len(spec.splitlines()) == 1:
        entry = RequirementLine(directives[0])
        if entry.target and (entry.target.kind is not TargetKind.UNKNOWN or VARIABLE.search(spec)):
            return entry
    raise UsageError(
        f"--package: {spec!r} is not a requirement, such as einops or 'numpy>=2'; "
        "give each its own --package, and put pip's options in a --requirements file"
    )


def _path_in(directive: Directive) -> str | None:
    if directive.flag not in (*_INCLUDE_FLAGS, Flag.FIND_LINKS):
        path = RequirementLine(directive).local_path
    elif _URL.match(directive.value):
        path = None
    else:
        path = directive.value
    if path and VARIABLE.search(path):
        return None
    return path


def _rebase_find_links(entry: RequirementLine, checkout: Checkout | None) -> RequirementLine:
    """Make --find-links relative to the checkout, as pip looks beside the file that names it."""
    path = _path_in(entry.directive)
    if entry.directive.flag is not Flag.FIND_LINKS or not path or not checkout:
        return entry
    beside = Path("/", entry.file).parent.joinpath(path).resolve()
    if not beside.exists() or not beside.is_relative_to(checkout.path):
        return entry
    value = os.path.relpath(beside, checkout.path)
    return entry._replace(directive=entry.directive._replace(value=value))


def _check_path(entry: RequirementLine, has_source: bool, checkout: Checkout | None) -> None:
    """Check a line's path. Absolute paths refer to the image, and relative ones to the source."""
    path = _path_in(entry.directive)
    if not path:
        return
    line = f"--package {str(entry.directive)!r}"
    if entry.file:
        line = f"the line {str(entry.directive)!r} of /{entry.file}"
    if entry.directive.flag in _INCLUDE_FLAGS:
        raise UsageError(f"{line} names a file that does not exist")
    if os.path.isabs(path):
        return
    if not has_source:
        raise UsageError(f"{line} names a path, but there is no source; pass --source")
    name = os.path.normpath(path)
    if name.partition("/")[0] == ".." or (checkout and not _may_hold(checkout, name)):
        raise UsageError(f"{line} names a path that is not in the source, or that git ignores")


def _may_hold(checkout: Checkout, name: str) -> bool:
    """Whether a file of the checkout is `name`, is under it, or is a symlink on the way to it."""
    if name == "." or checkout.files is None:  # a context is scanned later
        return True
    return any(
        f"{file}/".startswith(f"{name}/") or name.startswith(f"{file}/") for file in checkout.files
    )
