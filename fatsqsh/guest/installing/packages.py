"""What the job's Python has installed, and where it installs."""

from __future__ import annotations

import csv
import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple

from packaging.utils import canonicalize_name

from fatsqsh.guest.errors import Cause, InstallError

# The blank line ends whatever a sitecustomize may have printed.
_QUESTION = """
import importlib.util, json, sys, sysconfig
print()
print(json.dumps([
    sys.executable,
    sys.prefix,
    sys.base_prefix,
    sys.path,
    [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")],
    importlib.util.find_spec("pip") is not None,
]))
"""


class Distribution(NamedTuple):
    name: str
    version: str
    path: Path  # its .dist-info or .egg-info
    metadata: Path


class Record(NamedTuple):
    """A distribution's list of files, with a time that changes when it is installed again."""

    path: Path
    mtime: int

    def sources(self) -> list[str]:
        with open(self.path, encoding="utf-8", errors="surrogateescape", newline="") as file:
            names = [row[0] for row in csv.reader(file) if row]
        site = self.path.parent.parent
        # Names that begin with .. are scripts and data, outside the site directory.
        return [str(site / name) for name in names if name.endswith(".py") and name[:2] != ".."]


class Python(NamedTuple):
    """The `python3` that comes first on the job's PATH."""

    executable: str
    prefix: str
    base_prefix: str
    search_path: list[str]
    site_directories: list[str]  # where packages are installed
    has_pip: bool

    def distributions(self) -> dict[str, Distribution]:
        """Of two with one name, the one that an import finds."""
        found: dict[str, Distribution] = {}
        for path in self._metadata_paths():
            if distribution := _read_distribution(path):
                found.setdefault(distribution.name, distribution)
        return found

    def versions(self) -> dict[str, str]:
        return {name: found.version for name, found in sorted(self.distributions().items())}

    def records(self) -> set[Record]:
        paths = [path / "RECORD" for path in self._metadata_paths()]
        return {Record(path, path.stat().st_mtime_ns) for path in paths if path.is_file()}

    def _metadata_paths(self) -> list[Path]:
        # A site directory that does not exist yet is not on the search path, and will come first.
        absent = [entry for entry in self.site_directories if entry not in self.search_path]
        paths = []
        for entry in dict.fromkeys([*absent, *self.search_path]):
            if entry and Path(entry).is_dir():
                paths += sorted(Path(entry).glob("*.*-info"))
        return paths


def ask_python(env: Mapping[str, str]) -> Python:
    answer = subprocess.run(["python3", "-c", _QUESTION], env=env, cwd="/", stdout=subprocess.PIPE)
    if answer.returncode or not answer.stdout:
        raise InstallError(Cause.RECIPE, "python3 no longer starts in the image")
    return Python(*json.loads(answer.stdout.splitlines()[-1]))


def _read_distribution(path: Path) -> Distribution | None:
    for file in (path / "METADATA", path / "PKG-INFO", path):
        fields: dict[str, str] = {}
        with suppress(OSError), open(file, encoding="utf-8", errors="replace") as text:
            for line in text.read(4096).splitlines():
                name, _, value = line.partition(": ")
                fields.setdefault(name, value.strip())
        if "Name" in fields and "Version" in fields:
            return Distribution(canonicalize_name(fields["Name"]), fields["Version"], path, file)
    return None


def forget_queries(records: Iterable[Record]) -> None:
    """pip records a package's URL without its password, but with its query: maybe a token."""
    for record in records:
        with suppress(OSError, ValueError, KeyError):
            path = record.path.with_name("direct_url.json")
            origin = json.loads(path.read_text("utf-8"))
            if "?" in origin["url"]:
                origin["url"] = origin["url"].partition("?")[0]
                path.write_text(json.dumps(origin), "utf-8")
