"""Repeats a build up to the step that fails, and runs a command or a shell there.

A debug build takes no claim and publishes nothing, so an open shell blocks no other builder.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from fatsqsh.bake.builder import ContainerBuilder, read_answer
from fatsqsh.bake.lookup import look
from fatsqsh.bake.shell_command import EXCHANGE, CommandContainer, export_lines
from fatsqsh.bake.source_tree import SourceTree, get_source_tree
from fatsqsh.bake.stack import Stack, on_either_root, open_base
from fatsqsh.bake.step_loop import install
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.directory import Cache
from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.roots import Root
from fatsqsh.container.runtime import Container, Runtime
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import context, process, tasks
from fatsqsh.core.causes import Cause, FailedCommand
from fatsqsh.core.constants import HOST_MOUNT_DIR
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.request import Request
from fatsqsh.guest.exchange import BuildAnswer, BuildRequest
from fatsqsh.launch.run import command_pid
from fatsqsh.node.stack import NodeTrees
from fatsqsh.sources.inputs import base_source, fetch_other_images
from fatsqsh.sources.remote_versions import RequiredUrls

Announce = Callable[[Failure, FailedCommand], None]

# No start-up file is read, because it could change the step's variables.
_COMMAND_OR_SHELL = """
[ "$#" = 0 ] || exec "$@"
export HISTFILE={exchange}/history PS1='(debug) $PWD # '
command -v bash >/dev/null && exec bash --norc
exec /bin/sh
"""


class _DebugFinished(Exception):
    """Ends the build after the user's command has run in the failed step's container."""

    def __init__(self, status: int) -> None:
        self.status = status


def is_built(request: Request) -> bool:
    """Whether `build` would answer with a hit."""
    return not request.settings.refresh and bool(look(request, Cache.of(request.settings)).hit)


def debug(request: Request, command: Sequence[str], announce: Announce) -> int | None:
    """The status of `command`, or of a shell if that is empty. None if no step failed.

    Raises the failure of a build that fails outside its steps.
    """
    here = os.uname().machine
    if request.arch != here:
        raise Failure(Cause.ARCHITECTURE, f"this {here} node cannot build for {request.arch}")
    cache = Cache.of(request.settings)
    cache.create()
    trees = NodeTrees(request.settings, cache)
    builder = _DebugBuilder(choose_runtime(request.settings.runtime), trees, command, announce)
    with (
        trees,
        work_directory(request.settings.work_dir) as work,
        tasks.Task(lambda: _get_source_tree(request, work)) as source,
        open_base(base_source(request).fetch(work), request.arch) as base,
    ):
        other_images = fetch_other_images(request, work)
        runner = StepRunner(request, builder, work, source, RequiredUrls(request), other_images)
        try:
            on_either_root(runner, base, cache, _build_on_cached_layers)
        except _DebugFinished as finished:
            return finished.status
    return None


def _get_source_tree(request: Request, work: Path) -> SourceTree:
    return get_source_tree(request, work, on_fetched=lambda fetched: None)


def _build_on_cached_layers(stack: Stack) -> None:
    stack.builds_layers = False
    with install(stack) as (root, checks):
        stack.runner.check(root, checks)


class _DebugBuilder(ContainerBuilder):
    """When a step fails, starts the step's container again, with the same root and /tmp."""

    def __init__(
        self, runtime: Runtime, trees: NodeTrees, command: Sequence[str], announce: Announce
    ) -> None:
        super().__init__(runtime, trees)
        self.command = command
        self.announce = announce

    def perform(
        self, root: Root, request: BuildRequest, tree: Path, mounts: Sequence[Mount]
    ) -> BuildAnswer:
        self.last_start = None
        try:
            return super().perform(root, request, tree, mounts)
        except CannotMount:
            raise
        except Failure as failure:
            if self.last_start is None:
                raise
            container, tmp_dir = self.last_start
            exchange = tmp_dir / Path(HOST_MOUNT_DIR).name
            failed_command = read_answer(exchange).failed_command
            if failed_command is None:
                raise
            self._enter(
                root, container, Mount(str(exchange), HOST_MOUNT_DIR), failure, failed_command
            )

    def run_prepared(self, root: Root, name: str, prepared: CommandContainer) -> None:
        try:
            super().run_prepared(root, name, prepared)
        except CannotMount:
            raise
        except Failure as failure:
            if failure.cause is Cause.RUNTIME:
                raise
            exchange = Mount(str(prepared.exchange), EXCHANGE)
            self._enter(root, prepared.container, exchange, failure, prepared.command)

    def _enter(
        self, root: Root, failed: Container, exchange: Mount, failure: Failure, step: FailedCommand
    ) -> NoReturn:
        _write_debug_script(exchange, step)
        self.announce(failure, step)
        # The variables go through a file, since all users of the node can see arguments.
        inside = exchange.target
        script = f'echo $$ >{inside}/pid\nexec env -i /bin/sh {inside}/debug.sh "$@"\n'
        container = failed._replace(script=script, arguments=list(self.command), writable=True)
        launch = root.launch(self.runtime, container)
        env = {**launch.env, **_terminal_variables()}  # Enroot complains if TERM is unset
        status = process.foreground(launch.command, env, lambda: command_pid(Path(exchange.source)))
        raise _DebugFinished(status) from None


def _terminal_variables() -> dict[str, str]:
    return {"TERM": context.environ().get("TERM", "dumb")}


def _write_debug_script(exchange: Mount, failed_command: FailedCommand) -> None:
    lines = [
        "umask 022",
        *export_lines({**failed_command.env, **_terminal_variables()}),
        f"cd {shlex.quote(failed_command.directory)} 2>/dev/null || cd /",
        _COMMAND_OR_SHELL.format(exchange=exchange.target),
    ]
    _replace_file(Path(exchange.source, "debug.sh"), "\n".join(lines))
    _replace_file(Path(exchange.source, "history"), shlex.join(failed_command.command) + "\n")


def _replace_file(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # a step may have left a symlink here to a file on the host
    with open(path, "xb") as file:
        file.write(os.fsencode(text))
