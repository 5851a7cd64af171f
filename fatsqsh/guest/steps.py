"""The steps of an install. A build and a job that fell back perform the same list of them."""

from __future__ import annotations

import os
import shutil
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol, Sequence

from fatsqsh.guest.common import HOME_IN_IMAGE, STEP_PREFIX
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.installer import Installer
from fatsqsh.guest.replaced import note_base_packages
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.wheels import Wheel, choose
from fatsqsh.guest.workspace import Program, Workspace, run


class Stage(Enum):
    """Where the result of a step ends up."""

    LAYER = "in the dependency layer, which commits share"
    COMMIT = "in this commit's image"
    CHECK = "nowhere"


class Action(Protocol):
    def perform(self, workspace: Workspace) -> None: ...


class Step(NamedTuple):
    name: str
    stage: Stage
    action: Action
    sees_tarball: bool = True
    # Of a step in a layer: all that its result depends on, beside the root that it starts from.
    identity: object = None


def perform(steps: Sequence[Step], workspace: Workspace) -> None:
    os.umask(0o022)
    if any(step.stage is not Stage.CHECK for step in steps):
        note_base_packages(workspace.env)
    for step in steps:
        print(STEP_PREFIX + step.name, flush=True)
        try:
            step.action.perform(workspace)
        except InstallError as error:
            raise InstallError(error.cause, f"step {step.name}: {error}") from None
        except OSError as error:
            print(error, flush=True)
            raise InstallError(Cause.FILESYSTEM, f"step {step.name}: {error}") from None


class RunCommands(NamedTuple):
    commands: tuple[str, ...]
    directory: str

    def perform(self, workspace: Workspace) -> None:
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
        Installer(workspace, may_fetch_uv=False).install(arguments, Path("/"))
        shutil.rmtree(links)
        for wheel in self.wheels:
            _remove_keeping_times(workspace.source_dir / wheel.path)


def _remove_keeping_times(path: Path) -> None:
    before = path.parent.stat()
    path.unlink(missing_ok=True)
    os.utime(path.parent, ns=(before.st_atime_ns, before.st_mtime_ns))
