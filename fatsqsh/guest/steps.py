"""The steps of an install. A build and a job that fell back perform the same list of them."""

from __future__ import annotations

import os
import shutil
from enum import Enum
from pathlib import Path
from typing import Iterable, NamedTuple, Protocol
from urllib.parse import unquote

from fatsqsh.guest import installer
from fatsqsh.guest.common import HOME_IN_IMAGE, STEP_PREFIX
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.trees import copy_tree
from fatsqsh.guest.workspace import Workspace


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


def perform(steps: Iterable[Step], workspace: Workspace) -> None:
    os.umask(0o022)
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
            workspace.run(["sh", "-e", str(script)], Path(self.directory), f"`{command}`")


class PlaceSource(NamedTuple):
    """Puts the tarball in source-dir. Its wheels are large and go again, so they are linked."""

    wheels: tuple[str, ...]

    def perform(self, workspace: Workspace) -> None:
        linked = {str(workspace.tree / wheel) for wheel in self.wheels}
        copy_tree(workspace.tree, workspace.source_dir, linked)


class InstallRequirements(NamedTuple):
    """Paths are relative to the top of the tarball."""

    files: tuple[str, ...]
    packages: tuple[str, ...]  # the recipe's, then the wheels' dependencies
    directory: str  # where pip runs, since it resolves local paths from there
    has_hashes: bool
    in_source_dir: bool

    def perform(self, workspace: Workspace) -> None:
        top = workspace.source_dir if self.in_source_dir else workspace.tree
        files = [top / file for file in self.files]
        listed = []
        if self.packages:
            listed.append(workspace.write("packages.txt", "\n".join(self.packages)))
        # One --hash makes pip demand hashes for everything in the same call.
        calls = [files, listed] if self.has_hashes else [files + listed]
        for call in filter(None, calls):
            arguments = [f"--requirement={file}" for file in call]
            uv = installer.find_uv(workspace, fetch=True)
            installer.install(workspace, arguments, top / self.directory, uv)


class InstallWheels(NamedTuple):
    wheels: tuple[str, ...]

    def perform(self, workspace: Workspace) -> None:
        # pip records where a wheel came from, so a build and a job use the same path.
        links = Path(HOME_IN_IMAGE, "wheels")
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir(parents=True)
        for wheel in self.wheels:
            link = links / os.path.basename(unquote(wheel))
            if not link.exists():
                link.symlink_to(workspace.tree / wheel)
        arguments = ["--force-reinstall", "--no-deps", *sorted(map(str, links.iterdir()))]
        installer.install(
            workspace, arguments, Path("/"), installer.find_uv(workspace, fetch=False)
        )
        shutil.rmtree(links)
        for wheel in self.wheels:
            _remove_keeping_times(workspace.source_dir / wheel)


def _remove_keeping_times(path: Path) -> None:
    before = path.parent.stat()
    path.unlink(missing_ok=True)
    os.utime(path.parent, ns=(before.st_atime_ns, before.st_mtime_ns))
