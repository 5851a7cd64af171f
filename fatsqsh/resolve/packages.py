"""Reads `--package` and `--requirements` into lines, which then travel as a recipe's do."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fatsqsh.guest.errors import InstallError
from fatsqsh.guest.requirements.grammar import VARIABLE, Directive, Flag, parse_line
from fatsqsh.guest.requirements.reader import Entry, Reader
from fatsqsh.guest.requirements.targets import Kind
from fatsqsh.model.checkout import Checkout
from fatsqsh.model.recipe import Additions
from fatsqsh.support.errors import UsageError
from fatsqsh.support.masking import hide_passwords

_URL = re.compile(r"[A-Za-z][\w+.-]*:")
_NESTING = (Flag.INCLUDE, Flag.CONSTRAIN)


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
        entry = _from_the_top(entry, checkout)
        _check_path(entry, has_source, checkout)
        if entry.is_constraint:
            constraints.append(str(entry.directive))
        else:
            packages.append(str(entry.directive))
    return Additions(packages=packages, constraints=constraints)


def _read_file(file: str) -> list[Entry]:
    path = Path(os.path.abspath(file))
    if not path.is_file() and not path.is_fifo():
        raise UsageError(f"--requirements: {file} does not exist or is not a file")
    try:
        return Reader(Path("/")).read_file(path)
    except OSError as error:
        message = f"--requirements: cannot read {error.filename}: {error.strerror}"
        raise UsageError(message) from None
    except InstallError as error:
        raise UsageError(f"--requirements: {error}") from None


def _read_spec(spec: str) -> Entry:
    hide_passwords(spec)
    directives = parse_line(spec)
    if len(directives) == 1 and len(spec.splitlines()) == 1:
        entry = Entry(directives[0])
        if entry.target and (entry.target.kind is not Kind.UNKNOWN or VARIABLE.search(spec)):
            return entry
    raise UsageError(
        f"--package: {spec!r} is not a requirement, such as einops or 'numpy>=2'; "
        "give each its own --package, and put pip's options in a --requirements file"
    )


def _path_in(directive: Directive) -> str | None:
    if directive.flag not in (*_NESTING, Flag.FIND_LINKS):
        path = Entry(directive).local_path
    elif _URL.match(directive.value):
        path = None
    else:
        path = directive.value
    if path and VARIABLE.search(path):
        return None
    return path


def _from_the_top(entry: Entry, checkout: Checkout | None) -> Entry:
    """pip looks for a --find-links directory beside the file that names it."""
    path = _path_in(entry.directive)
    if entry.directive.flag is not Flag.FIND_LINKS or not path or not checkout:
        return entry
    beside = Path("/", entry.file).parent.joinpath(path).resolve()
    if not beside.exists() or not beside.is_relative_to(checkout.path):
        return entry
    value = os.path.relpath(beside, checkout.path)
    return entry._replace(directive=entry.directive._replace(value=value))


def _check_path(entry: Entry, has_source: bool, checkout: Checkout | None) -> None:
    """An absolute path is the image's, and a relative one the source's."""
    path = _path_in(entry.directive)
    if not path:
        return
    line = f"--package {str(entry.directive)!r}"
    if entry.file:
        line = f"the line {str(entry.directive)!r} of /{entry.file}"
    if entry.directive.flag in _NESTING:
        raise UsageError(f"{line} names a file that does not exist")
    if os.path.isabs(path):
        return
    if not has_source:
        raise UsageError(f"{line} names a path, but there is no source; pass --source")
    name = os.path.normpath(path)
    if name.partition("/")[0] == ".." or (checkout and not _holds(checkout, name)):
        raise UsageError(f"{line} names a path that is not in the source, or that git ignores")


def _holds(checkout: Checkout, name: str) -> bool:
    """One of its files is `name`, lies below it, or is a link on the way to it."""
    return name == "." or any(
        f"{file}/".startswith(f"{name}/") or name.startswith(f"{file}/")
        for file in checkout.files or ()
    )
