"""The key of a live checkout, which counts only the files that the install reads."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from fatsqsh.core import context, report
from fatsqsh.core.errors import UsageError
from fatsqsh.core.request import Checkout, digest
from fatsqsh.portable.defaults import with_defaults
from fatsqsh.portable.detect import DETECTED_REQUIREMENTS
from fatsqsh.portable.errors import InstallError
from fatsqsh.portable.plan import Plan
from fatsqsh.portable.projects import ANY_PYTHON, build_files_text, can_be_editable
from fatsqsh.portable.recipe import DETECT, Install
from fatsqsh.portable.requirements import Flag
from fatsqsh.portable.steps import (
    AskBackend,
    InstallPylock,
    InstallRequirements,
    RunCommands,
    Stage,
    Step,
    Sync,
)
from fatsqsh.portable.wheels import Wheel

# A project's files that any build backend may read, from the project's directory. A new package
# counts by the name of its __init__.py, because an editable install lists the packages.
_BUILD_FILE = re.compile(r"pyproject\.toml|setup\.(py|cfg)|.*requirements.*\.(txt|in)")
_PACKAGE = re.compile(r"(src/)?[^/]+/__init__\.py")
_PROSE_OR_CODE = (".py", ".md", ".rst")
_COMPILES = re.compile(r"ext[-_]modules|Extension|cmake|scikit.build|maturin|[Cc]ython|meson")
_NATIVE_SOURCE = re.compile(
    r".*(\.(c|cc|cpp|cxx|cu|cuh|h|hpp|hip|f|f90|pyx|pxd|rs|cmake)|CMakeLists\.txt|Cargo\.\w+)"
)


class _ReadsAnyFile(Exception):
    """The message names the part of the install whose inputs are not known."""


def as_live(checkout: Checkout, install: Install) -> Checkout:
    if install.source_dir == "/tmp":
        raise UsageError('--live cannot mount the checkout over /tmp; choose another "source-dir"')
    # The first edit must not change the version that a project takes from git.
    git = checkout.git and checkout.git._replace(is_dirty=False)
    live = checkout._replace(is_live=True, whole_content=checkout.content, git=git)
    try:
        return live._replace(content=_hash_install_inputs(live, install))
    except _ReadsAnyFile as why:
        report.note(f"every edit builds again despite --live: {why}")
    except InstallError:
        pass  # the build reports what is wrong with the checkout
    return live


def _hash_install_inputs(checkout: Checkout, install: Install) -> str:
    files = checkout.files or {}
    tree = Path(checkout.path)
    install = _without_search(with_defaults(tree, install, is_checkout=True), files)
    plan = Plan(tree, install, context.environ(), checkout.origin)
    instructions = []
    read = {wheel.path for wheel in plan.wheels}
    for step in plan.steps():
        if isinstance(step.action, AskBackend):
            # Only the build can ask the backend. Its answer follows from the project's files.
            directory = step.action.directory
            plan.learn(step, Wheel(directory, f"p{digest(directory)}", "0", ANY_PYTHON, (), ()))
        elif step.inputs:
            instructions.append(step.inputs.identity)
            read.update(step.inputs.files)
        else:
            _require_known_inputs(step, tree)
            instructions.append(_lines_of(step))
    if not plan.requirement_files <= files.keys():
        raise _ReadsAnyFile("git ignores a requirements file")
    for name in read.intersection(checkout.left_out):
        raise UsageError(f"--live leaves out {name}, which is large and untracked; `git add` it")
    of_projects = [dict(_project_inputs(tree, one, files)) for one in sorted(plan.projects)]
    of_steps = {name: files[name] for name in read if name in files}
    return digest([instructions, of_steps, of_projects])


def _without_search(install: Install, files: Collection[str]) -> Install:
    """Detection would search the whole directory, with the data that git ignores."""
    wheels = [name for name in files if name.endswith(".whl")]
    depth = min((name.count("/") for name in wheels), default=0)
    nearest = tuple(sorted(name for name in wheels if name.count("/") == depth))
    if DETECT in install.wheels:
        install = install._replace(wheels=(*_named(install.wheels), *nearest))
    if not any(name.endswith(DETECTED_REQUIREMENTS) for name in files):
        install = install._replace(requirements=_named(install.requirements))
    return install


def _named(patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(pattern for pattern in patterns if pattern != DETECT)


def _require_known_inputs(step: Step, tree: Path) -> None:
    """For a step that has no layer, and so sees the whole checkout."""
    action = step.action
    if step.note:
        raise _ReadsAnyFile(step.note)
    if isinstance(action, RunCommands) and step.stage is Stage.COMMIT:
        raise _ReadsAnyFile(f"{step.name} may read any file; make it a [[step]] with inputs")
    is_copied = False
    if isinstance(action, InstallRequirements):
        paths = [line for line in action.entries() if line.local_path]
        is_copied = any(line.directive.flag is not Flag.EDITABLE for line in paths)
    elif isinstance(action, Sync | InstallPylock):
        projects = [action.lock.project, *(one.path for one in action.lock.source_projects)]
        is_copied = not all(can_be_editable(tree / one, action.table.args) for one in projects)
    if is_copied:
        raise _ReadsAnyFile("the project is not installed as editable")


def _lines_of(step: Step) -> list[str]:
    if isinstance(step.action, InstallRequirements):
        return [str(line.directive) for line in step.action.entries()]
    return []


def _project_inputs(
    tree: Path, project: str, files: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """The names and hashes of the files that a project's editable install depends on."""
    text = build_files_text(tree / project)
    named = {os.path.normpath(word) for word in re.findall(r"[\w./+-]+", text)}
    is_compiled = _COMPILES.search(text)
    prefix = "" if project == "." else f"{project}/"
    for path, blob in files.items():
        is_plain_module = path.endswith(".py") and not path.endswith(("__init__.py", "setup.py"))
        if is_plain_module or not path.startswith(prefix):
            continue
        name = path.removeprefix(prefix)
        if _PACKAGE.fullmatch(name):
            yield path, "a package"
        elif (
            _BUILD_FILE.fullmatch(name)
            or (name in named and not name.endswith(_PROSE_OR_CODE))
            or (is_compiled and _NATIVE_SOURCE.fullmatch(name))
        ):
            yield path, blob
