"""The steps of an install. A build and a job that fell back perform the same list of them."""

from __future__ import annotations

import os
import shutil
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Protocol, Sequence

from fatsqsh.guest.common import HOME_IN_IMAGE, STEP_PREFIX
from fatsqsh.guest.errors import Cause, InstallError, Scene
from fatsqsh.guest.inputs import Inputs
from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.installing.replaced import note_base_packages
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.wheels import Wheel, choose, require_undamaged
from fatsqsh.guest.workspace import Program, Workspace, run


class Stage(Enum):
    """Where the result of a step ends up."""

    LAYER = "in a layer, which commits share"
    COMMIT = "in this commit's image"
    QUESTION = "in the plan, which needs it in order to go on"
    CHECK = "nowhere"


class Action(Protocol):
    def perform(self, workspace: Workspace) -> None: ...


class Step(NamedTuple):
    name: str
    stage: Stage
    action: Action
    env: Mapping[str, str]  # the recipe's variables for it
    inputs: Inputs | None = None  # of a step of Stage.LAYER
    uses_source_dir: bool = True
    note: str = ""  # what to tell the user before it runs


def perform(steps: Sequence[Step], workspace: Workspace) -> None:
    common_env = workspace.env
    if steps[0].stage in (Stage.LAYER, Stage.COMMIT):
        note_base_packages(common_env)
    for step in steps:
        print(STEP_PREFIX + step.name, flush=True)
        label = step.name if step.name.startswith("step ") else f"step {step.name}"
        workspace.env = {**common_env, **step.env}
        scene = Scene([], workspace.env, str(workspace.source_dir))
        try:
            with _inputs_in_place(step, workspace):
                step.action.perform(workspace)
        except InstallError as error:
            raise InstallError(error.cause, f"{label}: {error}", error.scene or scene) from None
        except OSError as error:
            print(error, flush=True)
            raise InstallError(Cause.FILESYSTEM, f"{label}: {error}", scene) from None
    workspace.env = common_env


@contextmanager
def _inputs_in_place(step: Step, workspace: Workspace) -> Iterator[None]:
    """They go again afterwards, so that the next step finds only its own and what this one made."""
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


class RunCommands(NamedTuple):
    commands: tuple[str, ...]
    directory: str

    def perform(self, workspace: Workspace) -> None:
        os.makedirs(self.directory, exist_ok=True)
        for command in self.commands:
            # Through a file, since every user of the node can see a process's arguments.
            script = workspace.write("command.sh", command)
            shell = ["sh", "-e", str(script)]
            run(Program(f"`{command}`", shell, workspace.env, Path(self.directory)))


class PlaceSource(NamedTuple):
    """Puts the tarball in source-dir. Its wheels are large and go again, so they are linked."""

    wheels: tuple[Wheel, ...]

    def perform(self, workspace: Workspace) -> None:
        linked = {str(workspace.tree / wheel.path) for wheel in self.wheels}
        copy_tree(workspace.tree, workspace.source_dir, linked)


class InstallWheels(NamedTuple):
    wheels: tuple[Wheel, ...]

    def perform(self, workspace: Workspace) -> None:
        # pip records where a wheel came from, so a build and a job use the same path.
        links = Path(HOME_IN_IMAGE, "wheels")
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir(parents=True)
        for wheel in choose(self.wheels):
            link = links / wheel.file_name
            if not link.exists():
                link.symlink_to(workspace.tree / wheel.path)
        arguments = ["--force-reinstall", "--no-deps", *sorted(map(str, links.iterdir()))]
        try:
            Installer(workspace, may_fetch_uv=False).install(arguments, Path("/"))
        except InstallError:
            for link in links.iterdir():  # pip's traceback does not say which
                require_undamaged(link)
            raise
        shutil.rmtree(links)
        for wheel in self.wheels:
            _remove_keeping_times(workspace.source_dir / wheel.path)


def _remove_keeping_times(path: Path) -> None:
    before = path.parent.stat()
    path.unlink(missing_ok=True)
    os.utime(path.parent, ns=(before.st_atime_ns, before.st_mtime_ns))
