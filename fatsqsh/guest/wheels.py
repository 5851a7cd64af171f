"""The source's own wheels: which of them this Python takes, and what they require."""

from __future__ import annotations

import os
import re
from email.parser import HeaderParser
from pathlib import Path
from typing import Callable, Iterable, NamedTuple, Sequence
from urllib.parse import unquote
from zipfile import ZipFile

from packaging.markers import Marker
from packaging.tags import parse_tag, sys_tags
from packaging.utils import canonicalize_name

from fatsqsh.guest.archives.unpack import wheel_file
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.requirements.targets import parse_target


class Wheel(NamedTuple):
    """A package of the source's own: a wheel, or a project and the wheel that it would give."""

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


def require_undamaged(path: Path) -> None:
    """This reads all of it."""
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


def choose(wheels: Sequence[Wheel]) -> list[Wheel]:
    """For each project, the wheel that suits this Python best.

    Where none does, or two do equally, all are kept, and the installer says what is wrong.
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


def holds(marker: str, extra: str = "") -> bool:
    """Whether an environment marker is true of this Python."""
    try:
        return not marker or Marker(marker).evaluate({"extra": extra})
    except (ValueError, RecursionError) as error:
        raise InstallError(Cause.RECIPE, f"the marker {marker!r} is not valid: {error}") from None


def may_hold(marker: str, extra: str = "") -> bool:
    """Whether it could be true of any Python. A plan is made without knowing the image's."""
    extras = re.findall(r"""extra\s*==\s*['"]([^'"]*)""", marker)
    return not extras or " or " in marker or any(canonicalize_name(one) == extra for one in extras)


def dependencies(
    wheels: Sequence[Wheel],
    wanted: Iterable[tuple[str, str]],
    applies: Callable[[str, str], bool] = holds,
) -> list[str]:
    """What the index must supply for `wanted`: names of `wheels`, each with an extra or "".

    What one wheel asks of another is not for the index, but the extras that it names are followed.
    """
    requires: dict[str, list[str]] = {}
    for wheel in wheels:
        requires.setdefault(wheel.name, []).extend(wheel.requires)
    pending = list(dict.fromkeys(wanted))
    lines = []
    for name, extra in pending:  # it grows as it is read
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
