"""Inspects the job's Python packages, tracks which were replaced, and compiles their bytecode."""

from __future__ import annotations

import csv
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple, Sequence
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fatsqsh.core.build_records import Replacement
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import EARLIER_COMMIT, HOME_IN_IMAGE, LINKED_WHEELS, is_within
from fatsqsh.guest.wheels import marker_holds

# The blank line ends whatever a sitecustomize may have printed.
_DESCRIBE_PYTHON = """
import importlib.util, json, site, sys, sysconfig
print()
print(json.dumps([
    sys.executable,
    sys.prefix,
    sys.base_prefix,
    sys.path,
    [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")],
    importlib.util.find_spec("pip") is not None,
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
]))
"""

# The base's package versions. Kept in the image during the build, so later steps can read them.
_BASE_VERSIONS = Path(HOME_IN_IMAGE, "base-packages.json")
# When each of the base's packages was installed. It stays in the image, so that what fatsqsh has
# installed is known as such also when that image is the base of another.
_BASE_TIMES = Path(HOME_IN_IMAGE, "base-times.json")

# Like pip, this script skips files that do not compile.
# A commit's bytecode is checked by its source's hash and not by its time, which is new with every
# commit. So it can be shared, and is copied from an earlier commit that has the same source.
_WORKER = f"""
import compileall, importlib.util, os, sys
from py_compile import PycInvalidationMode
is_commit_step = sys.argv[1] == "True"
mode = PycInvalidationMode.CHECKED_HASH if is_commit_step else None
def copy_earlier(path):
    target = importlib.util.cache_from_source(path)
    try:
        with open({EARLIER_COMMIT!r} + os.path.realpath(target), "rb") as earlier:
            code = earlier.read()
        with open(path, "rb") as source:
            digest = importlib.util.source_hash(source.read())
    except OSError:
        return False
    if not code.startswith(importlib.util.MAGIC_NUMBER + bytes([3, 0, 0, 0]) + digest):
        return False
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(target, "wb") as file:
        file.write(code)
    os.chmod(target, os.stat(path).st_mode & 0o644 | 0o200)
    return True
for path in map(os.fsdecode, sys.stdin.buffer.read().split(bytes(1))):
    if not (is_commit_step and copy_earlier(path)):
        compileall.compile_file(path, force=True, quiet=2, invalidation_mode=mode)
"""
_SOURCES_FOR_A_WORKER = 50  # fewer files do not repay starting another Python
_EMPTY_FILE_HASH = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"


class Distribution(NamedTuple):
    name: str
    version: str
    path: Path  # its .dist-info or .egg-info
    metadata: Path

    @property
    def install_time(self) -> int:
        return int(self.metadata.stat().st_mtime)


class InstalledRecord(NamedTuple):
    """A distribution's list of files, with a time that changes when it is installed again."""

    path: Path
    mtime: int

    @property
    def name(self) -> str:
        return canonicalize_name(self.path.parent.name.partition("-")[0])

    def sources(self) -> list[str]:
        names = [row[0] for row in read_record(self.path.parent)]
        site = self.path.parent.parent
        # Names that begin with .. are scripts and data, outside the site directory.
        return [str(site / name) for name in names if name.endswith(".py") and name[:2] != ".."]

    def requirements(self) -> list[Requirement]:
        requirements = []
        with suppress(FileNotFoundError):
            text = self.path.with_name("METADATA").read_text("utf-8", "replace")
            for line in _values_of("Requires-Dist", text):
                with suppress(InvalidRequirement):
                    requirements.append(Requirement(line))
        return requirements


def read_record(dist_info: Path) -> list[list[str]]:
    """A row for each file of the distribution: its path, hash and size."""
    with open(dist_info / "RECORD", encoding="utf-8", errors="surrogateescape", newline="") as file:
        return [row for row in csv.reader(file) if row]


def write_record(dist_info: Path, rows: Iterable[Iterable[str]], line_end: str = "\r\n") -> None:
    path = dist_info / "RECORD"
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file, lineterminator=line_end).writerows(rows)


def set_requested(dist_info: Path, is_requested: bool) -> None:
    """pip marks the packages that a line names with an empty file, which RECORD lists."""
    marker = dist_info / "REQUESTED"
    if marker.exists() == is_requested:
        return
    name = f"{dist_info.name}/{marker.name}"
    rows = [row for row in read_record(dist_info) if row[0] != name]
    if is_requested:
        marker.touch()
        rows.append([name, _EMPTY_FILE_HASH, "0"])
    else:
        marker.unlink()
    has_crlf = b"\r\n" in (dist_info / "RECORD").read_bytes()
    write_record(dist_info, sorted(rows), line_end="\r\n" if has_crlf else "\n")


def read_origin(dist_info: Path) -> dict[str, Any]:
    """The distribution's direct_url.json. Empty unless it was installed from a URL or a path."""
    try:
        return dict(json.loads((dist_info / "direct_url.json").read_text("utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


class Python(NamedTuple):
    """The `python3` that comes first on the job's PATH."""

    executable: str
    prefix: str
    base_prefix: str
    search_path: list[str]
    site_directories: list[str]  # where packages are installed
    has_pip: bool
    standard_library: str
    user_site: str  # where `pip install --user` would install

    def distributions(self) -> dict[str, Distribution]:
        """The installed distributions by name. Of two with one name, the one an import finds."""
        found: dict[str, Distribution] = {}
        for distribution in self.every_distribution():
            found.setdefault(distribution.name, distribution)
        return found

    def every_distribution(self) -> list[Distribution]:
        return list(filter(None, map(_read_distribution, self._metadata_paths())))

    def versions(self) -> dict[str, str]:
        return {name: found.version for name, found in self.distributions().items()}

    def records(self) -> set[InstalledRecord]:
        paths = [path / "RECORD" for path in self._metadata_paths()]
        return {InstalledRecord(path, path.stat().st_mtime_ns) for path in paths if path.is_file()}

    def _metadata_paths(self) -> list[Path]:
        # A site directory that does not exist yet is not on the search path, and will come first.
        absent = [entry for entry in self.site_directories if entry not in self.search_path]
        paths = []
        for entry in dict.fromkeys([*absent, *self.search_path]):
            if entry and Path(entry).is_dir():
                paths += sorted(Path(entry).glob("*.*-info"))
        return paths


def ask_python(env: Mapping[str, str]) -> Python:
    answer = subprocess.run(
        ["python3", "-c", _DESCRIBE_PYTHON], env=env, cwd="/", stdout=subprocess.PIPE
    )
    if answer.returncode or not answer.stdout:
        raise InstallError(Cause.RECIPE, "python3 no longer starts in the image")
    return Python(*json.loads(answer.stdout.splitlines()[-1]))


def _read_distribution(path: Path) -> Distribution | None:
    """Not with `importlib.metadata`, which fails on an old package's file that is not UTF-8."""
    for file in (path / "METADATA", path / "PKG-INFO", path):
        with suppress(OSError), open(file, encoding="utf-8", errors="replace") as text:
            headers = text.read(4096)
            names, versions = _values_of("Name", headers), _values_of("Version", headers)
            if names and versions:
                return Distribution(canonicalize_name(names[0]), versions[0], path, file)
    return None


def _values_of(field: str, metadata: str) -> list[str]:
    """With `email.parser`, reading the packages' names would take a tenth of a small build."""
    headers = metadata.partition("\n\n")[0]
    found = re.findall(rf"^{field}:(.*(?:\n[ \t].*)*)", headers, re.MULTILINE | re.IGNORECASE)
    return [" ".join(value.split()) for value in found if value.strip()]


def forget_queries(records: Iterable[InstalledRecord]) -> None:
    """Remove the query from recorded URLs. pip drops a password, but a query may hold a token."""
    for record in records:
        origin = read_origin(record.path.parent)
        if "?" in origin.get("url", ""):
            origin["url"] = origin["url"].partition("?")[0]
            record.path.with_name("direct_url.json").write_text(json.dumps(origin), "utf-8")


def version_bounds_of(installed: Iterable[InstalledRecord], source_names: set[str]) -> list[str]:
    """The bounds, such as app>=2, that the `installed` packages put on the source's packages."""
    version_bounds = []
    for record in installed if source_names else ():
        for requirement in record.requirements():
            name = canonicalize_name(requirement.name)
            if (
                name in source_names
                and requirement.specifier
                and marker_holds(str(requirement.marker or ""))
            ):
                version_bounds.append(f"{name}{requirement.specifier}")
    return version_bounds


def note_base_packages(env: Mapping[str, str]) -> None:
    """Record the base's packages, before any step. Only the first call on a base has an effect."""
    if _BASE_VERSIONS.exists() and _BASE_TIMES.exists():
        return
    python = ask_python(env)
    times = {str(one.path): one.install_time for one in python.every_distribution()}
    for file, content in ((_BASE_VERSIONS, python.versions()), (_BASE_TIMES, times)):
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(content))


def installed_since_base(python: Python) -> list[Distribution]:
    """What the steps have installed, even if another copy comes earlier on the search path."""
    times = json.loads(_BASE_TIMES.read_text())
    return [
        one for one in python.every_distribution() if times.get(str(one.path)) != one.install_time
    ]


def take_base_versions() -> dict[str, str]:
    """What `note_base_packages` recorded. Call this after the last step."""
    versions = dict(json.loads(_BASE_VERSIONS.read_text()))
    _BASE_VERSIONS.unlink()
    return versions


def replacements(before: Mapping[str, str], after: Mapping[str, str]) -> list[Replacement]:
    changed = [name for name in before if after.get(name, before[name]) != before[name]]
    return [Replacement(name, before[name], after[name]) for name in changed]


def source_path_of(distribution: Distribution, source_dir: Path) -> Path | None:
    """The project or wheel of the source that it was installed from, if any."""
    url = read_origin(distribution.path).get("url", "")
    path = Path(unquote(url.partition("file://")[2]))
    if is_within(path, source_dir) or is_within(path, Path(LINKED_WHEELS)):
        return path
    return None


def exact_requirement(distribution: Distribution) -> str:
    """A line of a requirements file that gives this very package again."""
    origin = read_origin(distribution.path)
    url = origin.get("url", "file:")
    if url.startswith("file:"):
        return f"{distribution.name}=={distribution.version}"
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{distribution.name} @ {url}"


def compile_sources(
    sources: Sequence[str], env: Mapping[str, str], most_workers: int, is_commit_step: bool
) -> None:
    """Write the sources' bytecode. The installer must have ended, since it may replace them."""
    if not sources:
        return
    workers = min(most_workers, len(sources) // _SOURCES_FOR_A_WORKER + 1)
    options = ["-SB", "-X", "utf8", "-W", "ignore"]
    command = ["python3", *options, "-c", _WORKER, str(is_commit_step)]

    def compile_share(number: int) -> int:
        share = os.fsencode("\0".join(sources[number::workers]))
        return subprocess.run(command, input=share, env=env, cwd="/").returncode

    with ThreadPoolExecutor(workers) as pool:
        for status in pool.map(compile_share, range(workers)):
            if status:
                raise OSError(f"compiling bytecode failed with status {status}")


def keep_user_site_of_image(python: Python) -> None:
    """What the base got by `pip install --user` stays on the search path, after what is baked."""
    if os.path.isdir(python.user_site):
        site = Path(python.site_directories[0])
        site.mkdir(parents=True, exist_ok=True)
        line = f"import site; site.addsitedir({python.user_site!a})\n"
        (site / "_fatsqsh_user_site.pth").write_text(line)
