"""Repeats a build as far as the step that fails, and runs a command there.

It takes no claim and publishes nothing, so an open shell holds up no other builder.
"""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.bake.base import Base, open_base
from fatsqsh.bake.layers import add_shared_steps
from fatsqsh.bake.leaks import file_system_time
from fatsqsh.bake.stack import Stack
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.bake.tarball import Tarball, get_tarball
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import find
from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.errors import Cause, Scene
from fatsqsh.guest.exchange import read_answer
from fatsqsh.guest.groups import Group
from fatsqsh.guest.request import BuildAnswer
from fatsqsh.model.request import Method, Request
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.protocol import Container, Mount
from fatsqsh.runtime.roots import Root, unpacked
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.sources import base_source, change_since
from fatsqsh.support import context, process, report, tasks
from fatsqsh.support.errors import Failure, NeedsPlainBuild

Announce = Callable[[Failure, Scene], None]

# The variables go through a file, since every user of the node can see a process's arguments.
_START = f"""
echo $$ >{HOST_MOUNT_DIR}/pid
exec env -i /bin/sh {HOST_MOUNT_DIR}/debug.sh "$@"
"""
# No start-up file is read, because it could change the step's variables.
_COMMAND_OR_SHELL = rf"""
[ "$#" = 0 ] || exec "$@"
export HISTFILE={HOST_MOUNT_DIR}/history PS1='(debug) $PWD # '
command -v bash >/dev/null && exec bash --norc
exec /bin/sh
"""
_SHELL_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


class _Visited(Exception):
    """Ends the build, once the command has run where it failed."""

    def __init__(self, status: int) -> None:
        self.status = status


def is_built(request: Request) -> bool:
    """Whether `build` would answer with a hit."""
    if request.settings.refresh:
        return False
    entry = find(Cache.of(request.settings), request.key, request.settings.layered)
    return entry is not None and not change_since(request, entry.stamp.validators)


def debug(request: Request, command: Sequence[str], announce: Announce) -> int | None:
    """The status of `command`, or of a shell if that is empty. None if no step failed.

    Raises the failure of a build that fails outside its steps.
    """
    here = os.uname().machine
    if request.arch != here:
        raise Failure(Cause.ARCHITECTURE, f"this {here} node cannot build for {request.arch}")
    cache = Cache.of(request.settings)
    cache.create()
    runtime = choose_runtime(request.settings.runtime)
    with (
        work_directory(request.settings.work_dir) as work,
        tasks.Task(lambda: _get_tarball(request, work)) as tarball,
        open_base(base_source(request).fetch(work)) as base,
        _VisitingRunner(request, runtime, work, tarball) as runner,
    ):
        runner.command = command
        runner.announce = announce
        try:
            _build(runner, base, cache)
        except _Visited as visit:
            return visit.status
    return None


def _get_tarball(request: Request, work: Path) -> Tarball:
    return get_tarball(request, work, on_fetched=lambda fetched: None)


def _build(runner: StepRunner, base: Base, cache: Cache) -> None:
    method = runner.request.settings.method
    if method != Method.PLAIN:
        try:
            _build_on_cached_layers(runner, base, cache)
            return
        except NeedsPlainBuild as why:
            if method == Method.GRAFT:
                raise
            report.note(f"building the plain way ({why})")
    runner.tarball.result()  # a bad tarball should not cost minutes of unpacking
    with report.step("unpack base"):
        root = unpacked([base.image.path], runner.work, runner.namespaces)
    _install_and_check(runner, root, runner.groups(), file_system_time(runner.work))


def _build_on_cached_layers(runner: StepRunner, base: Base, cache: Cache) -> None:
    stack = Stack(runner, base, cache)
    stack.builds_layers = False
    rest = add_shared_steps(stack)
    with stack.mounted() as root:
        _install_and_check(runner, root, rest)


def _install_and_check(
    runner: StepRunner, root: Root, groups: Iterable[Group], since: int = 0
) -> None:
    checks = runner.install(root, groups)
    runner.leaks.require_clean(root.changes, written_since=since)
    for check in checks:
        runner.perform(root, check)


class _VisitingRunner(StepRunner):
    """When a step fails, it starts that container again, with the same root and the same /tmp."""

    command: Sequence[str]
    announce: Announce

    def perform(self, root: Root, group: Group, mounts: Sequence[Mount] = ()) -> BuildAnswer:
        self.last_start = None
        try:
            return super().perform(root, group, mounts)
        except NeedsPlainBuild:
            raise
        except Failure as failure:
            if self.last_start is None:
                raise
            container, tmp_dir = self.last_start
            exchange = tmp_dir / Path(HOST_MOUNT_DIR).name
            scene = read_answer(exchange).scene
            if scene is None:
                raise
            _write_scene(exchange, scene)
            self.announce(failure, scene)
            raise _Visited(self._visit(root, container, exchange)) from None

    def _visit(self, root: Root, failed: Container, exchange: Path) -> int:
        container = failed._replace(script=_START, arguments=list(self.command), writable=True)
        private = Path(tempfile.mkdtemp(prefix="runtime-", dir=self.work))
        launch = self.runtime.launch(container, private)
        words = [*root.enter, *launch.command]
        env = {**launch.env, **_terminal()}  # Enroot complains of a terminal that has no name
        return process.foreground(words, env, lambda: _command_pid(exchange))


def _terminal() -> dict[str, str]:
    return {"TERM": context.environ().get("TERM", "dumb")}


def _write_scene(exchange: Path, scene: Scene) -> None:
    variables = {**scene.env, **_terminal()}
    lines = ["umask 022"]
    for name, value in variables.items():
        if re.fullmatch(_SHELL_NAME, name):
            # `command` keeps a variable that the shell holds read-only from ending the script.
            lines.append(f"command export {name}={shlex.quote(value)} 2>/dev/null")
    lines.append(f"cd {shlex.quote(scene.directory)} 2>/dev/null || cd /")
    lines.append(_COMMAND_OR_SHELL)
    _write_anew(exchange / "debug.sh", "\n".join(lines))
    _write_anew(exchange / "history", shlex.join(scene.command) + "\n")


def _write_anew(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # a step could write here, and a link would lead to the host
    with open(path, "xb") as file:
        file.write(os.fsencode(text))


def _command_pid(exchange: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((exchange / "pid").read_text())
    return None
