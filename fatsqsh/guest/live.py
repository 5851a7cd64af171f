"""Prepares an image for --live, where jobs mount their checkout over source-dir.

The mount hides whatever the install has written there. Modules and metadata are therefore kept
elsewhere, and an install that has written anything else is refused.
"""

from __future__ import annotations

import filecmp
import os
import shutil
from pathlib import Path
from typing import Iterator

from fatsqsh.guest.locks import write_stand_in_environment
from fatsqsh.guest.packages import ask_python
from fatsqsh.guest.workspace import Workspace
from fatsqsh.portable.constants import HOME_IN_IMAGE, UNMOUNTED_MARK, UV_ENVIRONMENT
from fatsqsh.portable.errors import Cause, InstallError

_GENERATED = Path(HOME_IN_IMAGE, "generated")
_NOT_NEEDED_BY_JOBS = ("__pycache__", "build", ".eggs", ".git", ".pdm-build")
_MOST_NAMED = 10
_FINDER = """# Written by fatsqsh: the modules that the project's install generated in its source.
import sys
FILES = %r
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in FILES:
            from importlib import util
            return util.spec_from_file_location(name, FILES[name])
sys.meta_path.append(Finder)
"""


def forget_files_of_base(workspace: Workspace) -> None:
    """Before the source is placed. Unless a step ran commands, what is there is the base's."""
    if not any(step.run for step in workspace.install.steps):
        _empty(workspace.source_dir)


def prepare_for_mount(workspace: Workspace) -> None:
    """After the last step."""
    python = ask_python(workspace.env)
    site = Path(python.site_directories[0])
    modules = {}
    hidden = []
    for path in _written_by_install(workspace.source_dir, workspace.tree):
        name = str(path.relative_to(workspace.source_dir))
        if path.suffix == ".egg-info":
            if any(site.glob("*.egg-link")):  # `setup.py develop` leaves its only metadata here
                shutil.copytree(path, site / path.name, dirs_exist_ok=True)
        elif path.suffix == ".py" and not os.path.lexists(workspace.tree / name):
            _GENERATED.mkdir(exist_ok=True)
            module = _module_name(path)
            modules[module] = str(shutil.copy(path, _GENERATED / f"{module}.py"))
        else:
            hidden.append(name)
    if hidden:
        names = ", ".join(sorted(hidden)[:_MOST_NAMED]) + (", …" if hidden[_MOST_NAMED:] else "")
        problem = f"--live would hide what the install wrote into the source: {names}"
        raise InstallError(Cause.USAGE, f"{problem}; leave --live out")
    if modules:
        (site / "_fatsqsh_generated.py").write_text(_FINDER % modules, "utf-8")
        (site / "_fatsqsh_generated.pth").write_text("import _fatsqsh_generated\n")
    write_stand_in_environment(Path(UV_ENVIRONMENT), python)
    if not workspace.install.check:  # checks run on the image, without any mount
        _empty(workspace.source_dir)
    (workspace.source_dir / UNMOUNTED_MARK).touch()


def _written_by_install(directory: Path, original: Path) -> Iterator[Path]:
    for path in directory.iterdir():
        before = original / path.name
        if path.name in _NOT_NEEDED_BY_JOBS:
            continue
        if path.is_symlink():
            if not before.is_symlink():
                yield path
        elif path.is_dir() and path.suffix != ".egg-info":
            yield from _written_by_install(path, before)
        elif not (before.is_file() and filecmp.cmp(path, before)):
            yield path


def _module_name(path: Path) -> str:
    parts = [path.stem]
    for directory in path.parents:
        if not (directory / "__init__.py").exists():
            break
        parts.insert(0, directory.name)
    return ".".join(parts)


def _empty(directory: Path) -> None:
    for path in directory.glob("*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
