"""Has the job import what was installed, and not the base image's copies of it.

A copy in the base can win in two ways. Its directory may be on the image's PYTHONPATH, which comes
before site-packages. And an editable install is often a finder that Python asks last. A finder of
our own overrules just those copies, so the rest of the image's search path keeps its order.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import is_within
from fatsqsh.guest.packages import (
    Distribution,
    Python,
    installed_since_base,
    read_origin,
    read_record,
    source_path_of,
)
from fatsqsh.guest.workspace import Workspace

_REDIRECT = "_fatsqsh_checkout"
# For each named module, prints every place where it is, starting with the one that an import would
# use. It imports nothing, so a module of a namespace package is sought in the parent's directories.
_FIND_MODULES = """
import json, os, sys
from importlib.machinery import PathFinder
def places(name):
    *parents, last = name.split(".")
    path = [os.path.join(entry, *parents) for entry in sys.path]
    asked = [(PathFinder, path)] if parents else [(finder, None) for finder in sys.meta_path]
    for finder, entries in asked + [(PathFinder, [entry]) for entry in path]:
        try:
            spec = finder.find_spec(last, entries)
            yield spec.origin or list(spec.submodule_search_locations)[0]
        except Exception:
            pass
del sys.path[0]
print()
print(json.dumps({name: list(places(name)) for name in json.load(sys.stdin)}))
"""
# It acts only where the base's copy would win, so a job's own PYTHONPATH still comes first.
_FINDER = """# Written by fatsqsh: what it installed comes before the base's copies.
import os, sys
from importlib.machinery import PathFinder
MODULES = %r
METADATA = %r
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        copy, own = MODULES.get(name, ("", ""))
        spec = os.path.exists(own) and PathFinder.find_spec(name, path)
        if spec and (spec.origin or list(spec.submodule_search_locations)[0]) == copy:
            if os.path.isdir(own):
                return PathFinder.find_spec(name, [os.path.dirname(own)])
            from importlib import util
            return util.spec_from_file_location(name, own)
    @staticmethod
    def find_distributions(context):
        for copy, own in METADATA:
            from importlib.metadata import MetadataPathFinder
            found = list(MetadataPathFinder().find_distributions(context))
            paths = [str(one._path) for one in found]
            if own in paths and copy in paths[:1 if context.name else None]:
                yield found[paths.index(own)]
sys.meta_path.insert(0, Finder)
"""


class _Shadowed(NamedTuple):
    copy: str  # the file that an import would find
    own: str  # the installed module's file, or its directory if it is a namespace package


def put_own_modules_first(python: Python, workspace: Workspace) -> dict[str, Distribution]:
    """Returns the distributions that this has put before others, by name."""
    site = Path(python.site_directories[0])
    for suffix in (".py", ".pth"):  # fatsqsh may have built the base, and left these files
        (site / f"{_REDIRECT}{suffix}").unlink(missing_ok=True)
    distributions = python.distributions()
    sites = list(map(Path, python.site_directories))
    installed = [one for one in installed_since_base(python) if one.path.parent in sites]
    names = {one: _module_names(one, _module_root(one, workspace)) for one in installed}
    places = _module_locations(sorted(set().union(*names.values())), workspace)
    modules: dict[str, _Shadowed] = {}
    metadata = []
    preferred = {}
    for distribution in installed:
        own_places = {name: places.get(name, []) for name in names[distribution]}
        shadowed = _shadowed_modules(distribution, own_places, python, workspace)
        modules.update(shadowed)
        first = distributions[distribution.name]
        if shadowed and first != distribution:
            metadata.append((str(first.path), str(distribution.path)))
            preferred[distribution.name] = distribution
    if modules:
        pairs = {name: tuple(shadowed) for name, shadowed in modules.items()}
        (site / f"{_REDIRECT}.py").write_text(_FINDER % (pairs, metadata), "utf-8")
        (site / f"{_REDIRECT}.pth").write_text(f"import {_REDIRECT}\n")
    return preferred


def _shadowed_modules(
    distribution: Distribution, places: dict[str, list[str]], python: Python, workspace: Workspace
) -> dict[str, _Shadowed]:
    root = _module_root(distribution, workspace)
    shadowed = {}
    for name, found in places.items():
        own = [place for place in found if is_within(Path(place), root)]
        if _is_editable(distribution):  # a guessed name may be that of any directory
            own = list(filter(os.path.isfile, own))
        if own and not is_within(Path(found[0]), root) and _is_copy(found[0], distribution, python):
            shadowed[name] = _Shadowed(found[0], own[0])
    if source_path_of(distribution, workspace.source_dir) or not shadowed:
        return shadowed
    # A requirement displaces only a copy of itself: not the source's module of the same name, nor
    # a directory of the image that is called like some `tests` or `tools` in its wheel.
    namespaces = {name.rpartition(".")[0] for name in places}
    main = shadowed.get(next(name for name in places if name not in namespaces))
    return shadowed if main and not is_within(Path(main.copy), workspace.source_dir) else {}


def _is_copy(place: str, distribution: Distribution, python: Python) -> bool:
    """A directory is a namespace package, which merges with the installed one and hides nothing."""
    if os.path.isdir(place) and not _is_editable(distribution):
        return False
    return not (_is_standard(place, python) or _is_installed_by(distribution, place))


def _is_editable(distribution: Distribution) -> bool:
    return bool(read_origin(distribution.path).get("dir_info", {}).get("editable"))


def _module_root(distribution: Distribution, workspace: Workspace) -> Path:
    """The directory under which the distribution's modules lie."""
    project = source_path_of(distribution, workspace.source_dir)
    return project if project and _is_editable(distribution) else distribution.path.parent


def _module_names(distribution: Distribution, root: Path) -> list[str]:
    """Its top modules and those in its namespace packages. The likeliest main one comes first."""
    usual = distribution.name.replace("-", "_")
    if _is_editable(distribution) or not (distribution.path / "RECORD").is_file():
        return _guessed_names(distribution, root, usual)
    files = {row[0] for row in read_record(distribution.path)}
    sizes = Counter(name for file in sorted(files) for name in _names_above(file, files))
    return sorted(sizes, key=lambda name: (name != usual, -sizes[name]))


def _names_above(file: str, files: set[str]) -> Iterator[str]:
    """The names on the way to a module's file, down to the first that is no namespace package."""
    if not file.endswith((".py", ".so")):
        return
    *directories, base_name = file.split("/")
    parts = [*directories, base_name.partition(".")[0]]
    for depth, part in enumerate(parts, 1):
        if not part.isidentifier():
            return
        yield ".".join(parts[:depth])
        if "/".join([*parts[:depth], "__init__.py"]) in files:
            return


def _guessed_names(distribution: Distribution, project: Path, usual: str) -> list[str]:
    """An editable install or an .egg-info need not list its modules, so the usual ones count."""
    names = {usual, *(path.name for path in project.glob("src/*"))}
    with suppress(OSError):
        names.update((distribution.path / "top_level.txt").read_text("utf-8", "replace").split())
    names = {name[: -len(".py")] if name.endswith(".py") else name for name in names}
    return sorted(filter(str.isidentifier, names))


def _is_installed_by(distribution: Distribution, file: str) -> bool:
    """Whether RECORD lists `file`. Some backends copy part of an editable project into the site."""
    with suppress(OSError):
        site = distribution.path.parent
        return any(str(site / row[0]) == file for row in read_record(distribution.path))
    return False


def _is_standard(place: str, python: Python) -> bool:
    """A module of the standard library is never displaced."""
    is_built_in = not place.startswith("/")
    return is_built_in or (place.startswith(python.standard_library) and "-packages/" not in place)


def _module_locations(names: list[str], workspace: Workspace) -> dict[str, list[str]]:
    if not names:
        return {}
    answer = subprocess.run(
        ["python3", "-B", "-c", _FIND_MODULES],
        input=json.dumps(names).encode(),
        env=workspace.env,
        cwd="/",
        stdout=subprocess.PIPE,
    )
    if answer.returncode:
        raise InstallError(Cause.RECIPE, "python3 cannot search the image for modules")
    return dict(json.loads(answer.stdout.splitlines()[-1]))
