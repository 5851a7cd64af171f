"""The builder: the part of a build that mounts images, and performs steps in containers on them.

The rest of a build only reads and writes the cache. So the cache's protocol can be tried with a
builder that starts no container.
"""

from __future__ import annotations

import errno
import json
import os
import pickle
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec

from fatsqsh.bake.shell_command import CommandContainer, ShellCommand, container_for
from fatsqsh.container.guest_archive import builder_archive
from fatsqsh.container.roots import Root
from fatsqsh.container.runtime import Container, Namespaces, Runtime, probe_namespaces
from fatsqsh.container.site import host_uv
from fatsqsh.core import process, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import EARLIER_COMMIT, HOST_MOUNT_DIR, MOUNTED_TREE
from fatsqsh.core.errors import CannotMount, Failure, NoPython
from fatsqsh.core.files import remove_tree
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.network_faults import main_network_fault_in
from fatsqsh.guest.exchange import (
    ANSWER_FILE,
    ARCHIVE_FILE,
    NO_PYTHON_FILE,
    READ_ONLY_FILE,
    REQUEST_FILE,
    STARTED_FILE,
    BuildAnswer,
    BuildRequest,
)
from fatsqsh.node.stack import NodeTrees

_PICKLE_PROTOCOL = 5  # the newest that Python 3.8 reads
# What a container runs, once the image's shell has started up. A Python that can run the guest
# removes the second file.
ENTRY_SCRIPT = f"""
: >{HOST_MOUNT_DIR}/{STARTED_FILE}
: >{HOST_MOUNT_DIR}/{NO_PYTHON_FILE}
command -v python3 >/dev/null && exec python3 -I -S -B -X utf8 {HOST_MOUNT_DIR}/{ARCHIVE_FILE}
"""


class Builder(Protocol):
    name: str  # the manifest gives it as the build's runtime
    namespaces: Namespaces  # in which its roots are unpacked and packed

    def mounted(
        self, images: Sequence[Path], work: Path, earlier_commit: Path | None
    ) -> AbstractContextManager[Root]:
        """A writable root on `images`, lowest first. Steps can also read `earlier_commit`."""

    def perform(
        self, root: Root, request: BuildRequest, tree: Path, mounts: Sequence[Mount]
    ) -> BuildAnswer:
        """Perform the request's steps on `root`. `tree` has the source files that they may see."""

    def run(self, root: Root, command: ShellCommand) -> None:
        """Raises ValueError if the image lacks the shell or the user."""


class ContainerBuilder:
    """Starts one container for each group of steps."""

    def __init__(self, runtime: Runtime, trees: NodeTrees) -> None:
        self.runtime = runtime
        self._trees = trees
        self.name: str = runtime.name
        self.namespaces = probe_namespaces(runtime)
        self.last_start: tuple[Container, Path] | None = None  # with its /tmp, for `debug`
        self._archive = tasks.Task(builder_archive)
        self._starts_writable = False

    def mounted(
        self, images: Sequence[Path], work: Path, earlier_commit: Path | None
    ) -> AbstractContextManager[Root]:
        return self._trees.mounted(images, work, self.namespaces, earlier_commit)

    def perform(
        self, root: Root, request: BuildRequest, tree: Path, mounts: Sequence[Mount]
    ) -> BuildAnswer:
        mounts = [*mounts, *host_uv(), Mount(str(tree), MOUNTED_TREE)]
        if root.earlier_commit:
            mounts.append(Mount(str(root.earlier_commit), EARLIER_COMMIT))
        return self._run_guest(root, request, mounts)

    def run(self, root: Root, command: ShellCommand) -> None:
        with container_for(root, command) as prepared:
            self.run_prepared(root, command.name, prepared)

    def run_prepared(self, root: Root, name: str, prepared: CommandContainer) -> None:
        with self._spawn(root, prepared.container) as child:
            for line in child.lines():
                child.record(line)
                report.printed(line)
        root.require_mounted()
        if status := child.process.returncode:
            cause, message = Cause.RECIPE, f"{name} failed with status {status}"
            if fault := main_network_fault_in("\n".join(child.tail)):
                cause, message = Cause.DOWNLOAD, f"{message}: {fault.value}"
            raise self._failure(root, child, prepared.exchange, cause, message)

    def _run_guest(self, root: Root, request: BuildRequest, mounts: list[Mount]) -> BuildAnswer:
        tmp_dir = Path(tempfile.mkdtemp(prefix="tmp-", dir=root.work))
        exchange = write_request(tmp_dir, request, self._archive.result())
        announcements = {step.announcement: step.name for step in request.group.steps}
        with self._start(root, tmp_dir, mounts) as child, ExitStack() as running_step:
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
                return self._run_guest(root, request, mounts)
            root.require_mounted()  # even on success: a step may not notice a lost mount
            if (exchange / NO_PYTHON_FILE).exists():
                raise NoPython
            answer = read_answer(exchange)
            if answer.cause or child.process.returncode:
                cause = answer.cause or Cause.RUNTIME
                raise self._failure(
                    root, child, exchange, cause, answer.error or "the container failed"
                )
        tasks.Task(partial(remove_tree, tmp_dir))
        return answer

    def _start(
        self, root: Root, tmp_dir: Path, mounts: list[Mount]
    ) -> AbstractContextManager[process.Child]:
        mounts = [Mount(str(tmp_dir), "/tmp", writable=True), *mounts]
        container = Container(
            ENTRY_SCRIPT, [], mounts, for_job=False, writable=self._starts_writable
        )
        self.last_start = (container, tmp_dir)
        return self._spawn(root, container)

    def _spawn(self, root: Root, container: Container) -> AbstractContextManager[process.Child]:
        launch = root.launch(self.runtime, container, before=self.namespaces.own_pids)
        return process.spawn(launch.command, launch.env)

    def _failure(
        self, root: Root, child: process.Child, exchange: Path, cause: Cause, message: str
    ) -> Failure:
        on_overlay = root.path != root.changes
        if not (exchange / STARTED_FILE).exists():
            message = f"{self.runtime.name} did not start the container; try `fatsqsh doctor`"
            failure = child.failure(Cause.RUNTIME, message)
            if on_overlay and failure.cause is Cause.RUNTIME:
                return CannotMount(f"{self.runtime.name} did not start on the overlay")
            return failure
        # The errno of a step's subprocess is visible only in the text that it printed.
        if on_overlay and any(os.strerror(errno.EXDEV) in line for line in child.tail):
            return CannotMount(
                "a step renamed a directory of the base, which fails across devices on an overlay"
            )
        return child.failure(cause, message)


def write_request(tmp_dir: Path, request: BuildRequest, archive: bytes) -> Path:
    """Prepare an empty directory to be a container's /tmp. Returns the exchange directory in it."""
    tmp_dir.chmod(0o1777)
    exchange = tmp_dir / Path(HOST_MOUNT_DIR).name
    exchange.mkdir()
    (exchange / REQUEST_FILE).write_bytes(pickle.dumps(request, _PICKLE_PROTOCOL))
    (exchange / ARCHIVE_FILE).write_bytes(archive)
    return exchange


def read_answer(exchange: Path) -> BuildAnswer:
    """Only an answer file proves success: an image's scripts can exit with 0 and run nothing."""
    try:
        return msgspec.convert(json.loads((exchange / ANSWER_FILE).read_text()), BuildAnswer)
    except (OSError, ValueError, msgspec.ValidationError):
        return BuildAnswer(cause=Cause.RUNTIME, error="the install ended without an answer")
