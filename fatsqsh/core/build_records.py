"""Small records about packages and checkouts, which a build reports and a stamp stores.

Every cache hit loads this module, so it must import little.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


# A stamp stores these two as JSON objects. msgspec would store a named tuple as a list.
@dataclass(frozen=True)
class Replacement:
    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.name} {self.old} with {self.new}"


def describe_replacements(replacements: list[Replacement]) -> str:
    return f"replaced packages of the base: {', '.join(map(str, replacements))}"


@dataclass(frozen=True, order=True)
class Resolved:
    name: str
    version: str = ""
    file: str = ""  # identifies the file, if the installer reports it; a version may have several
    is_requested: bool = True  # a requirement line names it, so it is not only a dependency
    is_plain_wheel: bool = True  # an index has it, ready to install


class GitState(NamedTuple):
    commit: str
    branch: str  # such as refs/heads/main. Empty for a detached HEAD
    tag: str  # the nearest one with a digit in it. Empty if there is none
    distance: int  # in commits, from that tag or else from the start
    is_dirty: bool
    is_top: bool  # the checkout is the whole work tree, and not a directory of it


@dataclass(frozen=True)
class Revision:
    """Which code a checkout had, so that its user can get that code again."""

    commit: str = ""  # empty without git
    dirty: bool = False  # it had uncommitted changes
    patch: str = ""  # the name under which the cache keeps those; empty if it does not
    # For `explain`: a hash of each file that differs from the commit, or "" for a removed one.
    changed: dict[str, str] | None = None

    def summary(self, digits: int | None = None) -> str:
        return self.commit[:digits] + (" + changes" if self.dirty else "")


class CheckoutOrigin(NamedTuple):
    """What a plan needs to know of a checkout, besides its files."""

    directory: str  # on the caller's machine
    git: GitState | None = None  # None unless the project's build asks git
