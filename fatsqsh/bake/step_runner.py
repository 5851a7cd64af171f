"""Runs a plan's steps in containers, whichever way their root was made."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from fatsqsh.bake.leaks import LeakSearch
from fatsqsh.bake.payloads import Payloads, can_unzip_ahead
from fatsqsh.bake.tarball import Tarball
from fatsqsh.guest.builder.parallel_wheels import installs_wheels, with_parallel_wheels
from fatsqsh.guest.common import HOST_MOUNT_DIR, STEP_PREFIX
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.exchange import (
    ENTRY_SCRIPT,
    READ_ONLY_FILE,
    STARTED_FILE,
    TREE_DIRECTORY,
    read_answer,
    write_request,
)
from fatsqsh.guest.groups import Group, group_steps
from fatsqsh.guest.inputs import visible_tree
from fatsqsh.guest.planning.plan import Plan
from fatsqsh.guest.request import BuildAnswer, BuildRequest
from fatsqsh.guest.steps import Stage
from fatsqsh.model.request import Request
from fatsqsh.runtime.guest_archive import builder_archive
from fatsqsh.runtime.host_mounts import host_uv, mount_variables
from fatsqsh.runtime.namespace import probe_namespaces
from fatsqsh.runtime.protocol import Container, Mount, Runtime
from fatsqsh.runtime.roots import Root, without_traces
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.support import allocation, process, report, tasks
from fatsqsh.support.errors import NeedsPlainBuild


class StepRunner:
    def __init__(
        self, request: Request, runtime: Runtime, work: Path, tarball: tasks.Task[Tarball]
    ) -> None:
        self.request = request
        self.runtime = runtime
        self.work = work
        self.tarball = tarball
        self.namespaces = probe_namespaces(runtime)
        self.answer = BuildAnswer()  # of the container that completed the image
        self.performed: set[str] = set()  # the steps that a job on the base would perform too
        self._variables, self._host_mounts = mount_variables(request.recipe.install.passed_names)
        self.leaks = LeakSearch(request.recipe.install.secrets, self._variables)
        self._archive = tasks.Task(builder_archive)
        self._starts_writable = False
        self.last_start: tuple[Container, Path] | None = None  # with its /tmp, for `debug`
        self._payloads: Payloads | None = None
        self._background = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop what still writes in the work directory."""
        self._background.close()

    @property
    def plan(self) -> Plan:
        """Waits for the tarball."""
        return self.tarball.result().plan

    def groups(self) -> Iterator[Group]:
        """One pass over the plan. Its wheels are unzipped from when the first is asked for."""
        self._background.close()
        if can_unzip_ahead(self.plan):
            self._payloads = self._background.enter_context(Payloads(self.plan, self.work))
        yield from group_steps(self.plan.steps())

    def install(self, root: Root, groups: Iterable[Group]) -> list[Group]:
        """Returns the checks. They run after packing, so that they leave nothing in the image."""
        checks = []
        for group in groups:
            if group.stage is Stage.CHECK:
                checks.append(group)
            else:
                self.perform(root, group)
        return checks

    def perform(self, root: Root, group: Group, mounts: Sequence[Mount] = ()) -> BuildAnswer:
        for step in group.steps:
            if step.note:
                report.note(step.note)
        with without_traces(root):
            if self._payloads and installs_wheels(group):
                with self._payloads.handing_over(root, self.namespaces.as_root) as news:
                    answer = self._perform(root, with_parallel_wheels(group), [*mounts, news])
            else:
                answer = self._perform(root, group, mounts)
        if group.stage is Stage.QUESTION:
            self.plan.learn(group.steps[0], answer.project)
        if group.stage is not Stage.CHECK:
            self.performed.update(step.name for step in group.steps)
        if group.completes_image:
            self.answer = answer
        return answer

    def discard(self, root: Root) -> None:
        """Remove a root's files now, beside the next steps, and not after the last."""
        tasks.Task(partial(remove_tree, root.changes))

    def _perform(self, root: Root, group: Group, mounts: Sequence[Mount]) -> BuildAnswer:
        request = BuildRequest(
            key=self.request.key,
            install=self.request.recipe.install,
            group=group,
            variables=self._variables,
            workers=allocation.cpus(),
        )
        tmp_dir = Path(tempfile.mkdtemp(prefix="tmp-", dir=self.work))
        exchange = write_request(tmp_dir, request, self._archive.result())
        announcements = {STEP_PREFIX + step.name: step.name for step in group.steps}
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
            answer = self._read_answer(child, exchange, on_overlay=root.path != root.changes)
        tasks.Task(partial(remove_tree, tmp_dir))
        return answer

    def _start(
        self, root: Root, group: Group, tmp_dir: Path, of_step: Sequence[Mount]
    ) -> AbstractContextManager[process.Child]:
        mounts = [Mount(str(tmp_dir), "/tmp", writable=True)]
        mounts += [*self._host_mounts, *host_uv(), *of_step]
        tree = visible_tree(self.plan.tree, group.visible_files)
        mounts.append(Mount(str(tree), f"{HOST_MOUNT_DIR}/{TREE_DIRECTORY}"))
        container = Container(
            root.path, ENTRY_SCRIPT, [], mounts, for_job=False, writable=self._starts_writable
        )
        self.last_start = (container, tmp_dir)
        private = Path(tempfile.mkdtemp(prefix="runtime-", dir=self.work))
        launch = self.runtime.launch(container, private)
        return process.spawn([*root.enter, *self.namespaces.own_pids, *launch.command], launch.env)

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
        # The errno of a step's own child reaches us only as the text that it printed.
        if on_overlay and any(os.strerror(errno.EXDEV) in line for line in child.tail):
            raise NeedsPlainBuild(
                "a step renamed a directory of the base, which fails across devices on an overlay"
            )
        raise child.failure(answer.cause or Cause.RUNTIME, answer.error or "the container failed")
