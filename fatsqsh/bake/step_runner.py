"""Hands a plan's steps to the builder, and keeps what it answers."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from fatsqsh.bake.builder import Builder
from fatsqsh.bake.layer_key import project_identity
from fatsqsh.bake.leaks import LeakSearch
from fatsqsh.bake.shell_command import ShellCommand
from fatsqsh.bake.source_tree import SourceTree
from fatsqsh.container.root_files import home_of
from fatsqsh.container.roots import Root, without_traces
from fatsqsh.container.site import installer_variables, mount_variables
from fatsqsh.core import allocation, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import DOWNLOADS, HOST_MOUNT_DIR
from fatsqsh.core.errors import Failure, NoPython
from fatsqsh.core.files import remove_tree
from fatsqsh.core.install import InstallerName
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.job_variables import complete_image
from fatsqsh.core.passed_variables import INSTALLER_SETTINGS
from fatsqsh.core.request import Request
from fatsqsh.guest.exchange import BuildAnswer, BuildRequest
from fatsqsh.guest.steps import (
    NO_COMMANDS,
    Group,
    InstallAndReport,
    InstallPylock,
    Resolve,
    Stage,
    Sync,
)
from fatsqsh.node.downloads import kept_downloads
from fatsqsh.plan.inputs import visible_tree
from fatsqsh.plan.plan import Plan, group_steps
from fatsqsh.sources.remote_versions import RequiredUrls
from fatsqsh.sources.source import Fetched


class StepRunner:
    def __init__(
        self,
        request: Request,
        builder: Builder,
        work: Path,
        source: tasks.Task[SourceTree],
        urls: RequiredUrls,
        other_images: Mapping[str, Fetched],
    ) -> None:
        self.request = request
        self.builder = builder
        self.work = work
        self.source = source
        self.other_images = other_images  # of a Dockerfile
        self.image_user = ""  # a Dockerfile's last USER
        self.answer = BuildAnswer()  # from the container that completed the image
        self.performed: set[str] = set()  # the steps that a job on the base would perform too
        self.opened: set[str] | None = set()  # in a live checkout. None if that is not known
        self._passed = installer_variables(request.recipe.install.passed_names, request.variables)
        self._variables, self._host_mounts = mount_variables(self._passed, HOST_MOUNT_DIR)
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
            variables=self._variables | self._home(root, group),
            workers=allocation.cpus(),
            is_live=self.request.is_live,
            observes_source=self.request.is_observed and group.stage is Stage.COMMIT,
        )
        tree = visible_tree(self.plan.tree, group.visible_files)
        with without_traces(root), self._downloads(group) as downloads:
            mounts = [*self._host_mounts, *mounts]
            if downloads:
                mounts.append(Mount(str(downloads), DOWNLOADS, writable=True))
            try:
                answer = self.builder.perform(root, request, tree, mounts)
            except NoPython:
                if not self._perform_without_python(root, group):
                    raise
                answer = BuildAnswer()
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

    def _downloads(self, group: Group) -> AbstractContextManager[Path | None]:
        """Kept for the steps that download every requirement. pip does that to resolve them too."""
        action = group.steps[0].action
        downloads_all = isinstance(action, InstallAndReport | InstallPylock | Sync)
        if self.request.recipe.install.installer is InstallerName.PIP:
            downloads_all |= isinstance(action, Resolve)
        # A file at a URL may have been replaced while its server still lets pip trust a kept copy.
        has_file_urls = not all(one.url.startswith("git+") for one in self.urls.versions)
        is_safe = group.stage is Stage.LAYER and not has_file_urls
        if self.request.settings.has_node_cache and downloads_all and is_safe:
            project = project_identity(self.request, self.plan)
            return kept_downloads(self.request.settings, project, self.work)
        return nullcontext()

    def _home(self, root: Root, group: Group) -> dict[str, str]:
        """The guest keeps the packages in this home's ~/.local on the search path."""
        with suppress(ValueError):  # a USER that no RUN needs may be unknown to the image
            if self.image_user and group.completes_image:
                return {"HOME": root.call(home_of, self.image_user)}
        return {}

    def _perform_without_python(self, root: Root, group: Group) -> bool:
        """`setup` may install Python, and a Dockerfile's image need not have any."""
        step, *others = group.steps
        if step.action == NO_COMMANDS and not others:
            root.call(complete_image, self.request.key)
            return True
        if step.name != "setup":
            return False
        with report.step(step.name):
            tmp_dir = tempfile.mkdtemp(prefix="tmp-", dir=self.work)
            for command in self.request.recipe.install.setup:
                shell_command = ShellCommand(
                    f"step setup: `{command}`",
                    words=(),
                    script=f"#!/bin/sh -e\n{command}\n",
                    passed=self._passed,
                    env={"LANG": "C.UTF-8", **INSTALLER_SETTINGS, **step.env},
                    mounts=[Mount(tmp_dir, "/tmp", writable=True)],
                )
                try:
                    self.builder.run(root, shell_command)
                except ValueError as error:
                    raise Failure(Cause.BASE, str(error)) from None
        return True

    def _note_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                report.note(note)

    def discard(self, root: Root) -> None:
        """Remove a root's files in the background, while the next steps run."""
        tasks.Task(partial(remove_tree, root.changes))
