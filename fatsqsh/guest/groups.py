"""Divides a plan's steps among containers. A build and a job that fell back divide them alike."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple, Sequence

from fatsqsh.guest.steps import PlaceSource, Stage, Step


class Group(NamedTuple):
    """The steps of one container, which starts with the image's own variables and an empty /tmp.

    So only the root passes from one group to the next, just as it does through a layer.
    """

    steps: tuple[Step, ...]
    follows_source: bool  # an earlier group put the source in place
    completes_image: bool

    @property
    def stage(self) -> Stage:
        return self.steps[0].stage

    @property
    def sees_tarball(self) -> bool:
        """A check sees only what is published."""
        return self.steps[0].sees_tarball and self.stage is not Stage.CHECK

    @property
    def leaves_source(self) -> bool:
        places_source = any(isinstance(step.action, PlaceSource) for step in self.steps)
        return self.follows_source or places_source


def group_steps(steps: Sequence[Step]) -> list[Group]:
    """Takes all the steps of a plan."""
    installing = [step for step in steps if step.stage is not Stage.CHECK]
    groups: list[Group] = []
    for _, neighbours in groupby(steps, lambda step: (step.stage, step.sees_tarball)):
        members = tuple(neighbours)
        follows_source = bool(groups) and groups[-1].leaves_source
        groups.append(Group(members, follows_source, members[-1] is installing[-1]))
    return groups
