"""A package of the base that an install replaced. Every hit reads these, so this imports little."""

from typing import NamedTuple


class Replacement(NamedTuple):
    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.name} {self.old} with {self.new}"
