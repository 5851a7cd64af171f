"""Turns a recipe and an unpacked tarball into the list of steps that installs them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple, Sequence

from fatsqsh.guest.dependencies import InstallRequirements
from fatsqsh.guest.detect import find_requirement_files, find_wheels, is_project
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.recipe import Install
from fatsqsh.guest.requirements.reader import Entry, Reader
from fatsqsh.guest.requirements.sharing import why_not_shared
from fatsqsh.guest.steps import InstallWheels, PlaceSource, RunCommands, Stage, Step
from fatsqsh.guest.wheels import Wheel, read_wheel


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    wheels: tuple[Wheel, ...]
    unshareable: str  # why the requirements are installed with each commit, if they are

    def steps_of(self, *stages: Stage) -> tuple[Step, ...]:
        return tuple(step for step in self.steps if step.stage in stages)


def make_plan(tree: Path, install: Install) -> Plan:
    files = find_requirement_files(tree, install.requirements)
    wheels = tuple(read_wheel(tree, path) for path in find_wheels(tree, install.wheels))
    if not (files or wheels or install.packages or install.setup or install.finish):
        raise InstallError(
            Cause.RECIPE,
            "the tarball has no requirements.txt, requirements-dev.txt or wheel; "
            "name its files in a recipe",
        )
    requirements = _requirements(tree, install, files, wheels)
    unshareable = why_not_shared(requirements.entries())
    source = Step("source", Stage.COMMIT, PlaceSource(wheels))

    steps = []
    if install.setup:
        setup = RunCommands(install.setup, "/")
        steps.append(Step("setup", Stage.LAYER, setup, sees_tarball=False, identity=install.setup))
    if unshareable:
        steps += [source, Step("requirements", Stage.COMMIT, requirements)]
    elif requirements.entries() or (install.wheel_deps and any(one.requires for one in wheels)):
        identity = requirements.identity()
        steps += [Step("requirements", Stage.LAYER, requirements, identity=identity), source]
    else:
        steps.append(source)
    if wheels:
        steps.append(Step("wheels", Stage.COMMIT, InstallWheels(wheels)))
    if install.finish:
        steps.append(Step("finish", Stage.COMMIT, RunCommands(install.finish, install.source_dir)))
    if install.check:
        steps.append(Step("check", Stage.CHECK, RunCommands(install.check, install.source_dir)))
    return Plan(tuple(steps), wheels, unshareable)


def _requirements(
    tree: Path, install: Install, files: Sequence[Path], wheels: tuple[Wheel, ...]
) -> InstallRequirements:
    reader = Reader(tree)
    of_files = [entry for file in files for entry in reader.read_file(file)]
    of_recipe = reader.read_lines(install.packages)
    directory = _pip_directory(tree, files[0].parent if files else tree, of_files + of_recipe)
    groups = (tuple(of_files), tuple(of_recipe))
    return InstallRequirements(groups, wheels, install.wheel_deps, os.path.relpath(directory, tree))


def _pip_directory(tree: Path, start: Path, entries: Sequence[Entry]) -> Path:
    """`start`, or the nearest directory above it from which lines such as `-e .` make sense."""
    paths = [path for entry in entries if (path := entry.local_path)]
    above = [tree / parent for parent in start.relative_to(tree).parents]
    for directory in [start, *above]:
        if all(_is_installable(directory / path) for path in paths):
            return directory
    return start


def _is_installable(path: Path) -> bool:
    return os.path.isfile(path) or is_project(path)
