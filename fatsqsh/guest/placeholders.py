"""Makes an installer treat certain packages as already installed, while it runs.

A placeholder is a .dist-info with no files, in the directory where packages are installed. If the
package satisfies what is asked, the installer keeps it. If not, the installer removes the
placeholder, and what it installs shadows the real package. Placeholders are made for:

- each of the source's own wheels, so that nothing fetches an older release from the index;
- each system package that has no list of its files, which pip could not uninstall;
- under uv, each package in another directory of the search path, where uv does not look.

If the base has another release of a source package in the install directory, the placeholder
temporarily replaces that release's .dist-info, and lists its files.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence

from fatsqsh.guest.packages import (
    Distribution,
    Python,
    read_record,
    version_bounds_of,
    write_record,
)
from fatsqsh.guest.wheels import Wheel, meets_version_bounds

_INSTALLER = "fatsqsh-placeholder"


class Placeholder(NamedTuple):
    name: str
    version: str
    metadata: str
    # Copied from the real package, which the placeholder hides. setuptools needs its entry points.
    entry_points: str = ""
    files: Sequence[Sequence[str]] = ()  # rows of RECORD, if it stands in for a package


@contextmanager
def placeholders(
    python: Python, wheels: Iterable[Wheel], scratch: Path, sees_whole_search_path: bool
) -> Iterator[None]:
    source_wheels = {wheel.name: wheel for wheel in wheels}
    wanted = {name: _for_wheel(wheel) for name, wheel in source_wheels.items()}
    with ExitStack() as stand_ins:
        for name, distribution in python.distributions().items():
            if str(distribution.path.parent) not in python.site_directories:
                if not sees_whole_search_path or not (distribution.path / "RECORD").exists():
                    wanted.setdefault(name, _for_distribution(distribution))
            elif name in source_wheels:
                placeholder = wanted.pop(name)
                # No placeholder if the base's packages reject the source's version: the installer
                # would replace them all to resolve the conflict.
                if meets_version_bounds(
                    [source_wheels[name]], version_bounds_of(python.records(), {name})
                ):
                    stand_ins.enter_context(_standing_in(placeholder, distribution, scratch))
        site = Path(python.site_directories[0])
        directories = [_write(placeholder, site) for placeholder in wanted.values()]
        try:
            yield
        finally:
            for directory in filter(_is_placeholder, directories):
                shutil.rmtree(directory)


@contextmanager
def _standing_in(placeholder: Placeholder, real: Distribution, scratch: Path) -> Iterator[None]:
    """Set `real` aside, since two .dist-info directories of one name confuse any installer."""
    rows = []
    with suppress(FileNotFoundError, NotADirectoryError):
        rows = [row for row in read_record(real.path) if not row[0].startswith(real.path.name)]
    placeholder = placeholder._replace(entry_points=_entry_points(real), files=rows)
    aside = os.path.join(tempfile.mkdtemp(dir=scratch), real.path.name)
    shutil.move(str(real.path), aside)
    directory = _write(placeholder, real.path.parent)
    try:
        yield
    finally:
        if _is_placeholder(directory):
            shutil.rmtree(directory)
            shutil.move(aside, real.path)


def _for_wheel(wheel: Wheel) -> Placeholder:
    lines = ["Metadata-Version: 2.1", f"Name: {wheel.name}", f"Version: {wheel.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in wheel.extras]
    lines += [f"Requires-Dist: {line}" for line in wheel.requires]
    return Placeholder(wheel.name, wheel.version, "\n".join(lines) + "\n")


def _for_distribution(distribution: Distribution) -> Placeholder:
    metadata = distribution.metadata.read_text("utf-8", "replace")
    entry_points = _entry_points(distribution)
    return Placeholder(distribution.name, distribution.version, metadata, entry_points)


def _entry_points(distribution: Distribution) -> str:
    try:
        return (distribution.path / "entry_points.txt").read_text("utf-8", "replace")
    except OSError:
        return ""


def _write(placeholder: Placeholder, site: Path) -> Path:
    stem = "-".join(part.replace("-", "_") for part in (placeholder.name, placeholder.version))
    directory = site / f"{stem.replace('/', '_')}.dist-info"
    files = {
        "METADATA": placeholder.metadata,
        "entry_points.txt": placeholder.entry_points,
        "INSTALLER": _INSTALLER,
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text, "utf-8")
    rows = [[f"{directory.name}/{name}", "", ""] for name in [*files, "RECORD"]]
    write_record(directory, [*rows, *placeholder.files])
    return directory


def _is_placeholder(directory: Path) -> bool:
    """False once the installer has removed it, or put the real package of that version there."""
    try:
        return (directory / "INSTALLER").read_text("utf-8") == _INSTALLER
    except OSError:
        return False
