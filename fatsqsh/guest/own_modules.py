"""Checks that the job will import the source's modules, and not the base image's copies.

A copy in the base can win, because an editable install is often a finder that Python asks last. For
editable installs, a new finder puts the checkout first. Other shadowed modules get a warning.
"""

from __future__ import annotations

import json
import subprocess
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.mounts import is_within
from fatsqsh.guest.packages import (
    Distribution,
    Python,
    ask_python,
    read_origin,
    read_record,
    source_path_of,
)
from fatsqsh.guest.workspace import Workspace

_REDIRECT = "_fatsqsh_checkout"
# Prints every location of each named module, starting with the one that an import would use.
_FIND_MODULES = """
import json, sys
from importlib.machinery import PathFinder
def places(name):
    asked = [(finder, None) for finder in sys.meta_path]
    for finder, path in asked + [(PathFinder, [entry]) for entry in sys.path]:
        try:
            spec = finder.find_spec(name, path)
            yield spec.origin or list(spec.submodule_search_locations)[0]
        except Exception:
            pass
del sys.path[0]
print()
print(json.dumps({name: list(places(name)) for name in sys.argv[1:]}))
"""
_FINDER = """# Written by fatsqsh: the checkout's modules come before the base's copies of them.
import sys
COPIES = %r
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in COPIES:
            from importlib import machinery, util
            copy, own = COPIES[name]
            spec = machinery.PathFinder.find_spec(name)
            if spec and (spec.origin or list(spec.submodule_search_locations)[0]) == copy:
                return util.spec_from_file_location(name, own)
sys.meta_path.insert(0, Finder)
"""


def check_own_modules(workspace: Workspace) -> None:
    python = ask_python(workspace.env)
    site = Path(python.site_directories[0])
    for suffix in (".py", ".pth"):  # fatsqsh may have built the base, and left these files
        (site / f"{_REDIRECT}{suffix}").unlink(missing_ok=True)
    copies = {}
    for distribution in python.distributions().values():
        origin = read_origin(distribution.path)
        installed_from = source_path_of(distribution, workspace.source_dir)
        if installed_from is None:
            continue
        is_editable = origin.get("dir_info", {}).get("editable")
        home = installed_from if is_editable else distribution.path.parent
        for name, places in _module_locations(_module_names(distribution, home), workspace).items():
            source_files = [
                one for one in places if is_within(Path(one), home) and Path(one).is_file()
            ]
            if (
                not source_files
                or is_within(Path(places[0]), home)
                or _is_installed_by(distribution, places[0])
            ):
                continue
            if is_editable and not _is_standard(places[0], python):
                copies[name] = (places[0], source_files[0])
            else:
                problem = (
                    f"`import {name}` gives {places[0]}, and not the source's {source_files[0]}"
                )
                workspace.notes.append(f"{problem}; remove that one in the recipe's setup")
    if copies:
        (site / f"{_REDIRECT}.py").write_text(_FINDER % copies, "utf-8")
        (site / f"{_REDIRECT}.pth").write_text(f"import {_REDIRECT}\n")


def _module_names(distribution: Distribution, home: Path) -> list[str]:
    """An editable install need not list its modules, so the usual places are guessed too."""
    names = {distribution.name.replace("-", "_")}
    with suppress(OSError):
        names.update((distribution.path / "top_level.txt").read_text("utf-8", "replace").split())
    if home == distribution.path.parent:
        with suppress(OSError):
            names.update(row[0].partition("/")[0] for row in read_record(distribution.path))
    else:
        names.update(path.name for path in home.glob("src/*"))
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
    command = ["python3", "-B", "-c", _FIND_MODULES, *names]
    answer = subprocess.run(command, env=workspace.env, cwd="/", stdout=subprocess.PIPE)
    if answer.returncode:
        return {}
    return dict(json.loads(answer.stdout.splitlines()[-1]))
