"""What a recipe says to install."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple, Tuple

# In `requirements` and `wheels`, this stands for the files that detection finds.
DETECT = ":detect:"
COMMAND_LINE_STEP = "packages"  # the name of the step that --package and --requirements make

Variables = Tuple[Tuple[str, str], ...]  # names and values


class InstallerName(str, Enum):
    PIP = "pip"
    UV = "uv"


class StepTable(NamedTuple):
    """A recipe's [[step]] table. As with `Install`, the defaults must never change."""

    name: str  # such as "step 2". Used in messages, and not part of the key
    requirements: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()  # constraint lines. Only --requirements sets them
    run: tuple[str, ...] = ()
    project: str = ""
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    env: Variables = ()


_TOP_PROJECT = StepTable("step 1", project=".")


class Install(NamedTuple):
    """A recipe's [install] table and its steps, with the chosen profiles merged in.

    A key leaves these defaults out, so changing one would give old keys a new meaning.
    """

    setup: tuple[str, ...] = ()
    requirements: tuple[str, ...] = (DETECT,)
    packages: tuple[str, ...] = ()
    wheels: tuple[str, ...] = (DETECT,)
    wheel_deps: bool = True
    finish: tuple[str, ...] = ()
    check: tuple[str, ...] = ()
    source_dir: str = "/opt/src"
    installer: InstallerName = InstallerName.PIP
    salt: str = ""
    pass_env: tuple[str, ...] = ()
    env: Variables = ()
    secrets: tuple[str, ...] = ()
    needs_source: bool = True
    steps: tuple[StepTable, ...] = ()

    @property
    def passed_names(self) -> tuple[str, ...]:
        """The caller's variables that the recipe asks for."""
        return (*self.pass_env, *self.secrets)

    @property
    def package_lines(self) -> list[str]:
        """The requirements that stand in the recipe or on the command line, and in no file."""
        return [*self.packages, *(line for step in self.steps for line in step.packages)]

    @property
    def names_nothing(self) -> bool:
        """Whether the recipe names nothing to install. `finish` counts, since it may install."""
        has_steps = any(step.name != COMMAND_LINE_STEP for step in self.steps)
        is_detected = self.requirements == self.wheels == (DETECT,)
        return is_detected and not (self.packages or has_steps or self.finish)

    @property
    def has_shared_steps(self) -> bool:
        """Whether a step may get a layer of its own."""
        return bool(self.setup or self.requirements or self.packages or self.wheels or self.steps)

    @property
    def starts_with_top_project(self) -> bool:
        return not (self.requirements or self.wheels) and self.steps[:1] == (_TOP_PROJECT,)

    def with_top_project(self) -> Install:
        """The project at the top of the source takes the place of detection."""
        return self._replace(requirements=(), wheels=(), steps=(_TOP_PROJECT, *self.steps))
