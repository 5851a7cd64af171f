"""Hands a plan's steps to the builder, and keeps what it answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from fatsqsh.bake.builder import Builder
from fatsqsh.bake.leaks import LeakSearch
from fatsqsh.bake.source_tree import SourceTree
from fatsqsh.container.roots import Root
from fatsqsh.container.site import mount_variables
from fatsqsh.core import allocation, report, tasks
from fatsqsh.core.files import remove_tree
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.request import Request
from fatsqsh.guest.exchange import BuildAnswer, BuildRequest
from fatsqsh.guest.steps import Group, Stage
from fatsqsh.plan.inputs import visible_tree
from fatsqsh.plan.plan import Plan, group_steps
from fatsqsh.sources.remote_versions import RequiredUrls


class StepRunner:
    def __init__(
        self,
        request: Request,
        builder: Builder,
        work: Path,
        source: tasks.Task[SourceTree],
        urls: RequiredUrls,
    ) -> None:
        self.request = request
        self.builder = builder
        self.work = work
        self.source = source
        self.answer = BuildAnswer()  # from the container that completed the image
        self.performed: set[str] = set()  # the steps that a job on the base would perform too
        self.opened: set[str] | None = set()  # in a live checkout. None if that is not known
        self._variables, self._host_mounts = mount_variables(
            request.recipe.install.passed_names, request.variables
        )
        # pyxis can save a private fat image. Private layers never leave their job.
        stays_in_job = request.settings.is_private and request.settings.layered
        secrets = () if stays_in_job else request.recipe.install.secrets
        self.leaks = LeakSearch(secrets, self._variables)
        self.urls = urls
        self._noted: set[str] = set()

    @property
    def plan(self) -> Plan:
        """The install plan. Blocks until the source is unpacked."""
        return self.source.result().plan

    def groups(self) -> Iterator[Group]:
        """Report the plan's notes, then yield its groups of steps."""
        self._note_once(self.plan.notes)
        for group in group_steps(self.plan.steps()):
            if self.opened is not None:
                # The key's own plan may be misled by a file that git ignores, such as a lock.
                self.opened.update(self.plan.requirement_files, group.visible_files or ())
            yield group

    def check(self, root: Root, checks: Iterable[Group]) -> None:
        for check in checks:
            self.perform(root, check)

    def perform(self, root: Root, group: Group, mounts: Sequence[Mount] = ()) -> BuildAnswer:
        for step in group.steps:
            if step.note:
                report.note(step.note)
            self.urls.ask_once(step)
        request = BuildRequest(
            key=self.request.key,
            install=self.request.recipe.install,
            group=group,
            variables=self._variables,
            workers=allocation.cpus(),
            is_live=self.request.is_live,
            observes_source=self.request.is_observed and group.stage is Stage.COMMIT,
        )
        tree = visible_tree(self.plan.tree, group.visible_files)
        answer = self.builder.perform(root, request, tree, [*self._host_mounts, *mounts])
        self._note_once(answer.notes)
        if group.stage is Stage.METADATA:
            self.plan.learn(group.steps[0], answer.project)
        if group.stage is not Stage.CHECK:
            self.performed.update(step.name for step in group.steps)
        if request.observes_source and self.opened is not None:
            self.opened = None if answer.opened is None else self.opened.union(answer.opened)
        if group.completes_image:
            self.answer = answer
        return answer

    def _note_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                report.note(note)

    def discard(self, root: Root) -> None:
        """Remove a root's files in the background, while the next steps run."""
        tasks.Task(partial(remove_tree, root.changes))
