"""What sets one resolution of a step apart from an earlier one."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from fatsqsh.guest.resolved import Resolved


class Difference(NamedTuple):
    """A package whose version or file has changed is both removed and added."""

    removed: tuple[Resolved, ...]
    added: tuple[Resolved, ...]
    relabelled: tuple[Resolved, ...]  # only `is_requested` has changed
    wanted: tuple[Resolved, ...]  # the whole new resolution

    @classmethod
    def between(cls, earlier: Sequence[Resolved], wanted: Sequence[Resolved]) -> Difference:
        before = {_artifact(package): package for package in earlier}
        after = {_artifact(package): package for package in wanted}
        return cls(
            removed=tuple(before[one] for one in before if one not in after),
            added=tuple(after[one] for one in after if one not in before),
            relabelled=tuple(
                after[one] for one in after if before.get(one, after[one]) != after[one]
            ),
            wanted=tuple(wanted),
        )

    @property
    def names(self) -> set[str]:
        """Of the packages whose files come or go."""
        return {package.name for package in self.removed + self.added}

    @property
    def is_empty(self) -> bool:
        return not (self.removed or self.added or self.relabelled)

    def __str__(self) -> str:
        removed = [f"-{package.name} {package.version}" for package in self.removed]
        added = [f"+{package.name} {package.version}" for package in self.added]
        return ", ".join(removed + added) or "which packages are asked for by name"


def _artifact(package: Resolved) -> tuple[str, str, str]:
    return package.name, package.version, package.file
