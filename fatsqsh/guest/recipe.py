"""What a recipe says to install."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple, Tuple

# In `requirements` and `wheels`, this stands for the files that detection finds.
DETECT = ":detect:"


Variables = Tuple[Tuple[str, str], ...]  # names and values


class InstallerName(str, Enum):
    PIP = "pip"
    UV = "uv"


class StepTable(NamedTuple):
    """A recipe's [[step]] table. As with `Install`, the defaults must never change."""

    name: str  # such as "step 2". It is for messages, and no part of the key
    requirements: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()  # lines. Only --requirements gives these
    run: tuple[str, ...] = ()
    project: str = ""
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    env: Variables = ()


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
