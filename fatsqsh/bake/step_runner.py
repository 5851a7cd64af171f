"""Runs a plan's steps in containers, on an overlay or on an unpacked base."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from fatsqsh.bake.leaks import LeakSearch
from fatsqsh.bake.tarball import Tarball
from fatsqsh.container.guest_archive import builder_archive
from fatsqsh.container.roots import Root, without_traces
from fatsqsh.container.runtime import Container, Mount, Runtime, probe_namespaces
from fatsqsh.container.site import host_uv, mount_variables
from fatsqsh.core import allocation, process, report, tasks
from fatsqsh.core.errors import NeedsPlainBuild
from fatsqsh.core.files import remove_tree
from fatsqsh.core.request import Request
from fatsqsh.portable.constants import EARLIER_COMMIT, LENT_TREE
from fatsqsh.portable.errors import Cause
from fatsqsh.portable.exchange import (
    ENTRY_SCRIPT,
    READ_ONLY_FILE,
    STARTED_FILE,
    BuildAnswer,
    BuildRequest,
    read_answer,
    write_request,
)
from fatsqsh.portable.inputs import visible_tree
from fatsqsh.portable.plan import Plan
from fatsqsh.portable.steps import Group, Stage, group_steps
from fatsqsh.sources.remote_versions import RequiredUrls


class StepRunner:
    def __init__(
        self,
        request: Request,
        runtime: Runtime,
        work: Path,
        tarball: tasks.Task[Tarball],
        urls: RequiredUrls,
    ) -> None:
        self.request = request
        self.runtime = runtime
        self.work = work
        self.tarball = tarball
        self.namespaces = probe_namespaces(runtime)
        self.answer = BuildAnswer()  # from the container that completed the image
        self.performed: set[str] = set()  # the steps that a job on the base would perform too
        self._variables, self._host_mounts = mount_variables(request.recipe.install.passed_names)
        self.leaks = LeakSearch(request.recipe.install.secrets, self._variables)
        self.urls = urls
        self._noted: set[str] = set()
        self._archive = tasks.Task(builder_archive)
        self._starts_writable = False
        self.last_start: tuple[Container, Path] | None = None  # with its /tmp, for `debug`

    @property
    def plan(self) -> Plan:
        """The install plan. Blocks until the tarball is unpacked."""
        return self.tarball.result().plan

    def groups(self) -> Iterator[Group]:
        """Report the plan's notes, then yield its groups of steps."""
        self._note_once(self.plan.notes)
        yield from group_steps(self.plan.steps())

    def check(self, root: Root, checks: Iterable[Group]) -> None:
        for check in checks:
            self.perform(root, check)

    def perform(self, root: Root, group: Group, mounts: Sequence[Mount] = ()) -> BuildAnswer:
        for step in group.steps:
            if step.note:
                report.note(step.note)
            self.urls.ask_once(step)
        with without_traces(root):
            answer = self._perform(root, group, mounts)
        self._note_once(answer.notes)
        if group.stage is Stage.METADATA:
            self.plan.learn(group.steps[0], answer.project)
        if group.stage is not Stage.CHECK:
            self.performed.update(step.name for step in group.steps)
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

    def _perform(self, root: Root, group: Group, mounts: Sequence[Mount]) -> BuildAnswer:
        request = BuildRequest(
            key=self.request.key,
            install=self.request.recipe.install,
            group=group,
            variables=self._variables,
            workers=allocation.cpus(),
            is_live=self.request.is_live,
        )
        tmp_dir = Path(tempfile.mkdtemp(prefix="tmp-", dir=self.work))
        exchange = write_request(tmp_dir, request, self._archive.result())
        announcements = {step.announcement: step.name for step in group.steps}
        with self._start(root, group, tmp_dir, mounts) as child, ExitStack() as running_step:
            for line in child.lines():
                if line in announcements:
                    running_step.close()
                    running_step.enter_context(report.step(announcements[line]))
                    child.tail.clear()
                else:
                    child.record(line)
                    report.printed(line)
            if (exchange / READ_ONLY_FILE).exists() and not self._starts_writable:
                self._starts_writable = True
                return self._perform(root, group, mounts)
            root.require_mounted()  # even on success: a step may not notice a lost mount
            answer = self._read_answer(child, exchange, on_overlay=root.path != root.changes)
        tasks.Task(partial(remove_tree, tmp_dir))
        return answer

    def _start(
        self, root: Root, group: Group, tmp_dir: Path, step_mounts: Sequence[Mount]
    ) -> AbstractContextManager[process.Child]:
        mounts = [Mount(str(tmp_dir), "/tmp", writable=True)]
        mounts += [*self._host_mounts, *host_uv(), *step_mounts]
        tree = visible_tree(self.plan.tree, group.visible_files)
        mounts.append(Mount(str(tree), LENT_TREE))
        if root.beside:
            mounts.append(Mount(str(root.beside), EARLIER_COMMIT))
        container = Container(
            ENTRY_SCRIPT, [], mounts, for_job=False, writable=self._starts_writable
        )
        self.last_start = (container, tmp_dir)
        launch = root.launch(self.runtime, container, before=self.namespaces.own_pids)
        return process.spawn(launch.command, launch.env)

    def _read_answer(self, child: process.Child, exchange: Path, on_overlay: bool) -> BuildAnswer:
        answer = read_answer(exchange)
        if answer.cause is None and not child.process.returncode:
            return answer
        if not (exchange / STARTED_FILE).exists():
            message = f"{self.runtime.name} did not start the container; try `fatsqsh doctor`"
            failure = child.failure(Cause.RUNTIME, message)
            if on_overlay and failure.cause is Cause.RUNTIME:
                raise NeedsPlainBuild(f"{self.runtime.name} did not start on the overlay")
            raise failure
        # The errno of a step's subprocess is visible only in the text that it printed.
        if on_overlay and any(os.strerror(errno.EXDEV) in line for line in child.tail):
            raise NeedsPlainBuild(
                "a step renamed a directory of the base, which fails across devices on an overlay"
            )
        raise child.failure(answer.cause or Cause.RUNTIME, answer.error or "the container failed")
