"""Runs a plan's steps in containers, whichever way their root was made."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path

from fatsqsh.bake.tarball import Tarball
from fatsqsh.guest.common import HOST_MOUNT_DIR, STEP_PREFIX
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.plan import Plan
from fatsqsh.guest.request import (
    ANSWER_FILE,
    ARCHIVE_FILE,
    REQUEST_FILE,
    STARTED_FILE,
    BuildAnswer,
    BuildRequest,
    dump_request,
)
from fatsqsh.guest.steps import Stage, Step
from fatsqsh.model.request import Request
from fatsqsh.runtime.guest_archive import guest_archive
from fatsqsh.runtime.host_mounts import host_uv, mount_variables
from fatsqsh.runtime.namespace import probe_namespaces
from fatsqsh.runtime.protocol import Container, Mount, Runtime
from fatsqsh.runtime.roots import Root, without_traces
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.support import allocation, process, report, tasks
from fatsqsh.support.errors import NeedsPlainBuild

_NO_PYTHON = BuildAnswer(
    cause=Cause.BASE, error="the base has no python3 on its PATH; use one with Python 3.8 or later"
)
_SCRIPT = f"""
: >{HOST_MOUNT_DIR}/{STARTED_FILE}
command -v python3 >/dev/null && exec python3 -I -S -B {HOST_MOUNT_DIR}/{ARCHIVE_FILE}
echo '{_NO_PYTHON.dumps()}' >{HOST_MOUNT_DIR}/{ANSWER_FILE}
"""


class StepRunner:
    def __init__(
        self, request: Request, runtime: Runtime, work: Path, tarball: tasks.Task[Tarball]
    ) -> None:
        self.request = request
        self.runtime = runtime
        self.work = work
        self.tarball = tarball
        self.namespaces = probe_namespaces(runtime)
        self.answer = BuildAnswer()  # of the last container that installed something
        self._variables, self._host_mounts = mount_variables(request.recipe.install.pass_env)
        self._archive = tasks.Task(guest_archive)
        self._tmp_dirs: dict[Path, Path] = {}  # what each root's containers see as /tmp

    @property
    def plan(self) -> Plan:
        """Waits for the tarball."""
        return self.tarball.result().plan

    def install_dependencies(self, root: Root) -> None:
        self._install(root, self.plan.steps_of(Stage.LAYER), completes_image=False)

    def install_rest(self, root: Root, has_dependencies: bool) -> None:
        stages = [Stage.COMMIT] if has_dependencies else [Stage.LAYER, Stage.COMMIT]
        self._install(root, self.plan.steps_of(*stages), completes_image=True)

    def check(self, root: Root) -> None:
        """Called after packing, so that a check leaves nothing in the image."""
        if steps := self.plan.steps_of(Stage.CHECK):
            self._run_container(root, steps, completes_image=False)

    def discard(self, root: Root) -> None:
        """Remove a root's files now, beside the next steps, and not after the last."""
        tasks.Task(partial(remove_tree, root.changes))
        if tmp_dir := self._tmp_dirs.pop(root.path, None):
            tasks.Task(partial(remove_tree, tmp_dir))

    def _install(self, root: Root, steps: Sequence[Step], completes_image: bool) -> None:
        with without_traces(root):
            for sees_tarball, grouped in groupby(steps, lambda step: step.sees_tarball):
                group = tuple(grouped)
                is_last = completes_image and group[-1] is steps[-1]
                self.answer = self._run_container(root, group, is_last)
                if not sees_tarball:
                    # On top of a layer, the next step would not find this one's /tmp either.
                    del self._tmp_dirs[root.path]

    def _run_container(
        self, root: Root, steps: tuple[Step, ...], completes_image: bool
    ) -> BuildAnswer:
        tmp_dir = self._tmp_dir(root)
        exchange = tmp_dir / Path(HOST_MOUNT_DIR).name
        self._write_request(exchange, steps, completes_image)
        mounts = [Mount(str(tmp_dir), "/tmp", writable=True)]
        mounts += self._host_mounts + host_uv()
        if steps[0].sees_tarball:
            mounts.append(Mount(str(self.tarball.result().tree), f"{HOST_MOUNT_DIR}/tree"))
        private = Path(tempfile.mkdtemp(prefix="runtime-", dir=self.work))
        container = Container(root.path, _SCRIPT, [], mounts, for_job=False)
        launch = self.runtime.launch(container, private)
        command = [*root.enter, *self.namespaces.own_pids, *launch.command]
        announcements = {STEP_PREFIX + step.name: step.name for step in steps}
        with process.spawn(command, launch.env) as child, ExitStack() as running_step:
            for line in child.lines():
                if line in announcements:
                    running_step.close()
                    running_step.enter_context(report.step(announcements[line]))
                    child.tail.clear()
                else:
                    child.record(line)
            return self._read_answer(child, exchange, on_overlay=root.path != root.changes)

    def _tmp_dir(self, root: Root) -> Path:
        if root.path not in self._tmp_dirs:
            path = Path(tempfile.mkdtemp(prefix="tmp-", dir=self.work))
            path.chmod(0o1777)
            self._tmp_dirs[root.path] = path
        return self._tmp_dirs[root.path]

    def _write_request(self, exchange: Path, steps: tuple[Step, ...], completes: bool) -> None:
        request = BuildRequest(
            key=self.request.key,
            install=self.request.recipe.install,
            steps=steps,
            completes_image=completes,
            variables=self._variables,
            workers=allocation.cpus(),
        )
        exchange.mkdir(exist_ok=True)
        (exchange / STARTED_FILE).unlink(missing_ok=True)
        (exchange / ANSWER_FILE).unlink(missing_ok=True)
        (exchange / REQUEST_FILE).write_bytes(dump_request(request))
        (exchange / ARCHIVE_FILE).write_bytes(self._archive.result())

    def _read_answer(self, child: process.Child, exchange: Path, on_overlay: bool) -> BuildAnswer:
        """Success is the guest's own word: an image's scripts can exit with 0 and run nothing."""
        try:
            answer = BuildAnswer.loads((exchange / ANSWER_FILE).read_text())
        except (OSError, ValueError):
            answer = BuildAnswer(cause=Cause.RUNTIME, error="the install ended without an answer")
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
