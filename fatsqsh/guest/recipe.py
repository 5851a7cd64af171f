"""What a recipe says to install."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

# In `requirements` and `wheels`, this stands for the files that detection finds.
DETECT = ":detect:"


class InstallerName(str, Enum):
    PIP = "pip"
    UV = "uv"


class Install(NamedTuple):
    """A recipe's [install] table, with the chosen profiles merged in.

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
