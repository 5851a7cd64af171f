"""Divides a plan's steps among containers. A build and a job that fell back divide them alike."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

from fatsqsh.guest.steps import RunCommands, Stage, Step


class Group(NamedTuple):
    """The steps of one container, which starts with the image's own variables and an empty /tmp.

    So only the root passes from one group to the next, just as it does through a layer.
    """

    steps: tuple[Step, ...]
    follows_source: bool  # an earlier group has worked in source-dir
    completes_image: bool

    @property
    def stage(self) -> Stage:
        return self.steps[0].stage

    @property
    def visible_files(self) -> tuple[str, ...] | None:
        """The files of the source that it is given. None stands for all of them."""
        if self.stage is Stage.CHECK:
            return ()  # a check sees only what is published
        inputs = self.steps[0].inputs
        return None if inputs is None else inputs.files

    @property
    def works_in_source(self) -> bool:
        return self.stage in (Stage.LAYER, Stage.COMMIT) and self.steps[0].uses_source_dir


def group_steps(steps: Iterable[Step]) -> Iterator[Group]:
    """It takes no step from beyond a question before that has been performed."""
    follows_source = False
    for members, completes_image in _divide(steps):
        group = Group(members, follows_source, completes_image)
        yield group
        follows_source = follows_source or group.works_in_source


def _divide(steps: Iterable[Step]) -> Iterator[tuple[tuple[Step, ...], bool]]:
    waiting: list[Step] = []
    for step in steps:
        # Commands may change the image's profile, which only the next container reads.
        if waiting and (
            step.stage is not Stage.COMMIT or isinstance(waiting[-1].action, RunCommands)
        ):
            yield tuple(waiting), step.stage is Stage.CHECK
            waiting = []
        if step.stage is Stage.COMMIT:
            waiting.append(step)
        else:
            yield (step,), False
    if waiting:
        yield tuple(waiting), True
