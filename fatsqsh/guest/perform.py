"""Performs the steps of an install in a builder's container."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Sequence

from packaging.utils import canonicalize_name

from fatsqsh.core.causes import Cause, FailedCommand, InstallError
from fatsqsh.core.constants import LINKED_WHEELS
from fatsqsh.guest.by_difference import resolve_or_amend
from fatsqsh.guest.dependencies import install_requirements
from fatsqsh.guest.installers import Pip, choose_installer
from fatsqsh.guest.locks import install_pylock, sync_uv_lock
from fatsqsh.guest.own_modules import put_own_modules_first
from fatsqsh.guest.packages import ask_python, note_base_packages
from fatsqsh.guest.programs import NetworkError, Program, run
from fatsqsh.guest.projects import ANY_PYTHON, can_ask_git
from fatsqsh.guest.requirements import render_requirements
from fatsqsh.guest.steps import (
    Action,
    AskBackend,
    InstallPylock,
    InstallRequirements,
    InstallWheels,
    PlaceSource,
    Resolve,
    RunCommands,
    Stage,
    Step,
    Sync,
)
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.wheels import Wheel, best_wheels, require_undamaged
from fatsqsh.guest.workspace import Workspace


def perform(steps: Sequence[Step], workspace: Workspace) -> None:
    common_env = workspace.env
    if steps[0].stage in (Stage.LAYER, Stage.COMMIT) and not isinstance(steps[0].action, Resolve):
        note_base_packages(common_env)
    for step in steps:
        print(step.announcement, flush=True)
        if "PYTHONPATH" in common_env and _may_import_packages(step):
            workspace.env = common_env
            put_own_modules_first(ask_python(common_env), workspace)
        workspace.is_commit_step = step.stage is Stage.COMMIT
        label = step.name if step.name.startswith("step ") else f"step {step.name}"
        workspace.env = {**common_env, **step.env}
        if not can_ask_git(workspace.tree, workspace.env):
            workspace.env = {**common_env, **step.env_without_git, **step.env}
        failed_command = FailedCommand([], workspace.env, str(workspace.source_dir))
        try:
            with _inputs_in_place(step, workspace):
                _perform_action(step.action, workspace)
        except InstallError as error:
            raise InstallError(
                error.cause, f"{label}: {error}", error.failed_command or failed_command
            ) from None
        except OSError as error:
            print(error, flush=True)
            raise InstallError(Cause.FILESYSTEM, f"{label}: {error}", failed_command) from None
    workspace.env = common_env


def _may_import_packages(step: Step) -> bool:
    """Whether the step runs the user's code, which must import the same packages as a job."""
    if step.stage is Stage.LAYER:
        return isinstance(step.action, RunCommands)
    return step.stage is Stage.COMMIT and not isinstance(step.action, (PlaceSource, InstallWheels))


def _perform_action(action: Action, workspace: Workspace) -> None:
    if isinstance(action, RunCommands):
        run_commands(action, workspace)
    elif isinstance(action, PlaceSource):
        place_source(action, workspace)
    elif isinstance(action, InstallRequirements):
        install_requirements(action, choose_installer(workspace, action.entries()))
    elif isinstance(action, InstallWheels):
        install_wheels(action, workspace)
    elif isinstance(action, AskBackend):
        ask_backend(action, workspace)
    elif isinstance(action, Sync):
        sync_uv_lock(action, workspace)
    elif isinstance(action, InstallPylock):
        install_pylock(action, workspace)
    else:
        resolve_or_amend(action, workspace)


@contextmanager
def _inputs_in_place(step: Step, workspace: Workspace) -> Iterator[None]:
    """Copy a step's inputs to source-dir, and remove the unchanged ones before the next step."""
    if step.inputs is None or not step.inputs.files:
        yield
        return
    paths = [workspace.source_dir / file for file in step.inputs.files]
    directories = {parent for path in paths for parent in path.parents if not parent.exists()}
    copy_tree(workspace.tree, workspace.source_dir)
    placed = {path: _signature(path) for path in paths}
    yield
    for path, signature in placed.items():
        if path.is_dir() and not path.is_symlink():
            directories.add(path)
        elif signature and _signature(path) == signature:
            path.unlink()
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):  # the step has made something there
            directory.rmdir()


def _signature(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def run_commands(action: RunCommands, workspace: Workspace) -> None:
    os.makedirs(action.directory, exist_ok=True)
    for command in action.commands:
        # The command goes in a file, since every user of the node can see a process's arguments.
        script = workspace.write("command.sh", command)
        shell = ["sh", "-e", str(script)]
        run(Program(f"`{command}`", shell, workspace.env, Path(action.directory)))


def place_source(action: PlaceSource, workspace: Workspace) -> None:
    linked = {str(workspace.tree / wheel.path) for wheel in action.wheels}
    if action.links_git:
        linked.add(str(workspace.tree / ".git"))
    copy_tree(workspace.tree, workspace.source_dir, linked)


def remove_git_link(workspace: Workspace) -> None:
    link = workspace.source_dir / ".git"
    if link.is_symlink() and os.readlink(link) == str(workspace.tree / ".git"):
        _remove_keeping_times(link)


def install_wheels(action: InstallWheels, workspace: Workspace) -> None:
    # pip records where a wheel came from, and `source_path_of` knows the source's by this path.
    links = Path(LINKED_WHEELS)
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir(parents=True)
    for wheel in best_wheels(action.wheels):
        link = links / wheel.file_name
        if not link.exists():
            link.symlink_to(workspace.tree / wheel.path)
    files = sorted(links.iterdir())
    installer = choose_installer(workspace, may_fetch_uv=False)
    options = ["--force-reinstall", "--no-deps", *installer.unzip_options(links / "unzipped")]
    try:
        installer.install([*options, *map(str, files)], Path("/"))
    except InstallError:
        for link in files:  # pip's traceback does not name a damaged wheel
            require_undamaged(link)
        raise
    shutil.rmtree(links)
    for wheel in action.wheels:
        _remove_keeping_times(workspace.source_dir / wheel.path)


def _remove_keeping_times(path: Path) -> None:
    before = path.parent.stat()
    path.unlink(missing_ok=True)
    os.utime(path.parent, ns=(before.st_atime_ns, before.st_mtime_ns))


def ask_backend(action: AskBackend, workspace: Workspace) -> None:
    copy = workspace.scratch / "project"
    copy_tree(workspace.tree, copy)
    report = workspace.scratch / "report.json"
    options = workspace.write(
        "options.txt", render_requirements(action.options, copy, workspace.env)
    )
    arguments = ["--report", str(report), "--requirement", str(options)]
    if "--no-build-isolation" in action.args:
        arguments.append("--no-build-isolation")
    try:
        Pip(workspace, ask_python(workspace.env)).dry_run(
            [*arguments, str(copy / action.directory)]
        )
    except NetworkError:
        raise
    except InstallError:  # as with pip before 22.2; the project is then installed in one step
        return
    metadata = json.loads(report.read_text("utf-8"))["install"][0]["metadata"]
    workspace.project = Wheel(
        path=action.directory,
        name=canonicalize_name(metadata["name"]),
        version=metadata["version"],
        tag=ANY_PYTHON,
        requires=tuple(metadata.get("requires_dist", ())),
        extras=tuple(metadata.get("provides_extra", ())),
    )
