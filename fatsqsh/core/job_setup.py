"""What a caller asks of a job's container, besides its image. None of it counts in the key."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from fatsqsh.core import context
from fatsqsh.core.errors import UsageError
from fatsqsh.core.recipe import VARIABLE


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool = False
    options: str = ""  # for Enroot's fstab, where the user gave them in pyxis's way
    is_optional: bool = False  # a node that lacks the source leaves the mount out
    origin: str = "--container-mounts"  # where the user asked for it, for an error


class JobSetup(NamedTuple):
    """The caller makes this once, and each of the job's nodes follows it."""

    mounts: Sequence[Mount] = ()  # of --mount
    variables: Mapping[str, str] = MappingProxyType({})  # of --env
    home: str = ""  # empty if it is not to be mounted
    links_in_home: Sequence[str] = ()
    own_directories: Sequence[str] = ()  # the current directory, under each of its names
    directory: str = ""  # the real path of --chdir, or else of the current directory
    is_chdir: bool = False  # in a frozen checkout, the command then starts in `directory`'s copy
    may_start_in_image: bool = False  # `directory` may be a path of the image
    has_workdir: bool = False  # --container-workdir decides where the command starts
    may_freeze: bool = False  # the checkout is live by default, and not by --live
    # These two have names within the checkout: see sources/data_paths.py.
    data_directories: Sequence[str] = ()
    links: Sequence[str] = ()


def parse_mount(text: str) -> Mount:
    source, _, target = re.sub(":r[ow]$", "", text).partition(":")
    target = target or os.path.abspath(source)
    if not source or not target.startswith("/") or ":" in target:
        raise UsageError(f"{text!r} is not SOURCE[:TARGET][:ro], with an absolute target")
    writable = not text.endswith(":ro")
    return Mount(os.path.abspath(source), os.path.normpath(target), writable)


def parse_variable(text: str) -> dict[str, str]:
    name, has_value, value = text.partition("=")
    if not VARIABLE.fullmatch(name):
        raise UsageError(f"{name!r} is not a variable's name")
    if has_value:
        return {name: value}
    if name in context.environ():
        return {name: context.environ()[name]}
    return {}
