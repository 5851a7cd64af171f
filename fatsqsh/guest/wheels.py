"""Reads the source's wheels, picks those that suit this Python, and lists their dependencies."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Callable, Iterable, NamedTuple, Sequence
from urllib.parse import unquote
from zipfile import ZipFile

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.tags import parse_tag, sys_tags
from packaging.utils import canonicalize_name

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.guest.requirements import parse_target

_DIST_INFO = r"([\w.+!-]+)\.dist-info/"
_LARGEST_METADATA = 16 << 20


class Wheel(NamedTuple):
    """A package in the source: a wheel file, or a project described as the wheel it would build."""

    path: str  # from the top of the source
    name: str
    version: str
    tag: str  # as in its file name: py3-none-any
    requires: tuple[str, ...]
    extras: tuple[str, ...]

    @property
    def file_name(self) -> str:
        return unquote(os.path.basename(self.path))


def read_wheel(tree: Path, path: Path) -> Wheel:
    from email.parser import HeaderParser  # it is slow to load, and most containers read no wheel

    try:
        metadata = HeaderParser().parsestr(wheel_file(path, "METADATA")[1])
        name, version, *_, python, abi, platform = unquote(path.stem).split("-")
    except Exception as error:  # zipfile and its decompressors each have errors of their own
        raise _unreadable(path, error) from None
    return Wheel(
        path=str(path.relative_to(tree)),
        name=canonicalize_name(name),
        version=metadata.get("Version", version).strip(),
        tag=f"{python}-{abi}-{platform}",
        requires=tuple(" ".join(line.split()) for line in metadata.get_all("Requires-Dist", [])),
        extras=tuple(metadata.get_all("Provides-Extra", [])),
    )


def is_wheel(path: Path) -> bool:
    """A wheel has one .dist-info at its top. A zip of installed packages has several."""
    with ZipFile(path) as archive:
        found = [name for name in archive.namelist() if re.fullmatch(_DIST_INFO + "WHEEL", name)]
    return len(found) == 1


def wheel_file(wheel: Path, name: str) -> tuple[str, str]:
    """A wheel's `<name>-<version>`, and the text of one file in its .dist-info."""
    with ZipFile(wheel) as archive:
        for member in archive.namelist():
            match = re.fullmatch(_DIST_INFO + name, member)
            if match:
                with archive.open(member) as file:
                    return match[1], file.read(_LARGEST_METADATA).decode("utf-8", "replace")
    message = f"{wheel.name} is a zip file but not a wheel: it has no .dist-info/{name}"
    raise InstallError(Cause.TARBALL, message)


def wheel_file_name(wheel: Path) -> str:
    """Rebuild the wheel's file name from its metadata. pip needs it, and a URL may not have it."""
    release, text = wheel_file(wheel, "WHEEL")
    tags = re.findall(r"^Tag: *([\w.]+)-([\w.]+)-([\w.]+)", text, re.MULTILINE)
    if not tags:
        tags = [("py3", "none", "any")]
    project, _, version = release.rpartition("-")
    fields = [project.replace("-", "_"), version]
    for column in range(3):  # Python, ABI and platform
        fields.append(".".join(sorted({tag[column] for tag in tags})))
    return "-".join(fields) + ".whl"


def require_undamaged(path: Path) -> None:
    """Check the CRC of every file in the wheel, which reads the whole wheel."""
    try:
        with ZipFile(path) as archive:
            damaged = archive.testzip()
    except Exception as error:
        raise _unreadable(path, error) from None
    if damaged:
        raise _unreadable(path, f"{damaged} is damaged")


def _unreadable(path: Path, why: object) -> InstallError:
    message = f"the wheel {path.name} cannot be read ({why}); make it again"
    return InstallError(Cause.TARBALL, message)


def best_wheels(wheels: Sequence[Wheel]) -> list[Wheel]:
    """For each project, the wheel that suits this Python best.

    If no wheel suits, or several tie, they are all kept, and the installer reports the problem.
    """
    if len({wheel.name for wheel in wheels}) == len(wheels):
        return list(wheels)
    ranks = {tag: rank for rank, tag in enumerate(sys_tags())}

    def rank_of(wheel: Wheel) -> int:
        return min(ranks.get(tag, len(ranks)) for tag in parse_tag(wheel.tag))

    chosen = []
    for wheel in wheels:
        best = min(rank_of(other) for other in wheels if other.name == wheel.name)
        if rank_of(wheel) == best:
            chosen.append(wheel)
    return chosen


def marker_holds(marker: str, extra: str = "") -> bool:
    """Whether an environment marker is true of this Python."""
    try:
        return not marker or Marker(marker).evaluate({"extra": extra})
    except (ValueError, RecursionError) as error:
        raise InstallError(Cause.RECIPE, f"the marker {marker!r} is not valid: {error}") from None


def marker_may_hold(marker: str, extra: str = "") -> bool:
    """Whether a marker could be true of some Python. A plan does not know the image's Python."""
    extras = re.findall(r"""extra\s*==\s*['"]([^'"]*)""", marker)
    return not extras or " or " in marker or any(canonicalize_name(one) == extra for one in extras)


def dependencies(
    wheels: Sequence[Wheel],
    wanted: Iterable[tuple[str, str]],
    applies: Callable[[str, str], bool] = marker_holds,
) -> list[str]:
    """The requirements to fetch from the index for `wanted`, a list of (wheel name, extra or "").

    A dependency on another of `wheels` is left out, but its own dependencies and extras are
    followed.
    """
    requires: dict[str, list[str]] = {}
    for wheel in wheels:
        requires.setdefault(wheel.name, []).extend(wheel.requires)
    pending = list(dict.fromkeys(wanted))
    lines = []
    for name, extra in pending:  # the loop appends the wheels that these depend on
        for line in requires[name]:
            target = parse_target(line)
            if not applies(target.marker, extra):
                continue
            if target.name not in requires:
                lines.append(without_marker(line, target.marker))
                continue
            asked = [(target.name, one) for one in ("", *target.extras)]
            pending += [pair for pair in asked if pair not in pending]
    return list(dict.fromkeys(lines))


def without_marker(line: str, marker: str) -> str:
    if not marker:
        return line
    return line[: line.rindex(marker)].rstrip("; ")


def meets_version_bounds(wheels: Iterable[Wheel], version_bounds: Iterable[str]) -> bool:
    versions = {wheel.name: wheel.version for wheel in wheels}
    for requirement in map(Requirement, version_bounds):
        version = versions.get(requirement.name, "")
        if not requirement.specifier.contains(version, prereleases=True):
            return False
    return True
