"""Makes an installer take a package for installed, while it runs.

A placeholder is a .dist-info with no files, in the directory where packages are installed. If the
package satisfies what is asked, the installer leaves it be. If not, the installer removes the
placeholder, and what it installs shadows the real thing. There is one for:

- each of the source's own wheels, so that nothing fetches an older release from the index;
- each package of the system's that pip could not uninstall, having no list of its files;
- under uv, each package in another directory of the search path, where uv does not look.
"""

from __future__ import annotations

import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

from fatsqsh.guest.installing.packages import Distribution, Python
from fatsqsh.guest.wheels import Wheel

_INSTALLER = "fatsqsh-placeholder"


class Placeholder(NamedTuple):
    name: str
    version: str
    metadata: str
    # It hides the real package's own. setuptools, for one, finds its commands through these.
    entry_points: str = ""


@contextmanager
def placeholders(python: Python, wheels: Iterable[Wheel], for_uv: bool) -> Iterator[None]:
    wanted = {wheel.name: _for_wheel(wheel) for wheel in wheels}
    for name, distribution in python.distributions().items():
        if str(distribution.path.parent) in python.site_directories:
            wanted.pop(name, None)  # two of one name in one directory would confuse any installer
        elif for_uv or not (distribution.path / "RECORD").exists():
            wanted.setdefault(name, _for_distribution(distribution))
    site = Path(python.site_directories[0])
    directories = [_write(placeholder, site) for placeholder in wanted.values()]
    try:
        yield
    finally:
        for directory in filter(_is_placeholder, directories):
            shutil.rmtree(directory)


def _for_wheel(wheel: Wheel) -> Placeholder:
    lines = ["Metadata-Version: 2.1", f"Name: {wheel.name}", f"Version: {wheel.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in wheel.extras]
    lines += [f"Requires-Dist: {line}" for line in wheel.requires]
    return Placeholder(wheel.name, wheel.version, "\n".join(lines) + "\n")


def _for_distribution(distribution: Distribution) -> Placeholder:
    metadata = distribution.metadata.read_text("utf-8", "replace")
    entry_points = ""
    with suppress(OSError):
        entry_points = (distribution.path / "entry_points.txt").read_text("utf-8", "replace")
    return Placeholder(distribution.name, distribution.version, metadata, entry_points)


def _write(placeholder: Placeholder, site: Path) -> Path:
    stem = "-".join(part.replace("-", "_") for part in (placeholder.name, placeholder.version))
    directory = site / f"{stem.replace('/', '_')}.dist-info"
    files = {
        "METADATA": placeholder.metadata,
        "entry_points.txt": placeholder.entry_points,
        "INSTALLER": _INSTALLER,
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files["RECORD"] = "".join(f"{directory.name}/{name},,\n" for name in [*files, "RECORD"])
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text, "utf-8")
    return directory


def _is_placeholder(directory: Path) -> bool:
    """False once the installer has removed it, or put the real package of that version there."""
    try:
        return (directory / "INSTALLER").read_text("utf-8") == _INSTALLER
    except OSError:
        return False
