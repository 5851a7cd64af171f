"""Projects that have a lock file."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.inputs import Inputs
from fatsqsh.guest.recipe import StepTable
from fatsqsh.guest.steps import Action


class LockedProject(NamedTuple):
    dependencies: Action  # installs all that is locked but the source's own projects
    inputs: Inputs  # of `dependencies`
    project: Action  # installs those projects, editable, once the source is in place
    directories: tuple[str, ...]  # theirs, from the top of the source
    why_not_shared: str = ""


def locked_project(tree: Path, table: StepTable) -> LockedProject | None:
    """None if the step's project has no lock file."""
    return None
