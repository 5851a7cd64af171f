"""The container for one command that needs only the image's shell, and so no guest."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fatsqsh.container.root_files import clean_up_after_command, prepare_for_command
from fatsqsh.container.roots import Root
from fatsqsh.container.runtime import MOUNT_POINTS, Container
from fatsqsh.container.site import mount_variables
from fatsqsh.core.causes import FailedCommand
from fatsqsh.core.files import remove_tree
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.passed_variables import CERTIFICATES, move_passwords_to_netrc
from fatsqsh.core.recipe import VARIABLE
from fatsqsh.guest.exchange import STARTED_FILE

EXCHANGE = "/run/.fatsqsh"  # not under /tmp, which commands clear
_OF_THE_RUNTIME = ("HOME", "USER", "LOGNAME", "SHELL", "TERM", "LC_ALL")


class ShellCommand(NamedTuple):
    name: str  # for messages
    words: Sequence[str]
    script: str = ""  # it begins with #!, and runs in place of `words`
    # Each of these three overrides the one before.
    image_env: Mapping[str, str] | None = None  # None for what /etc/environment says
    passed: Mapping[str, str] = {}  # of the caller's variables. Their paths are mounted
    env: Mapping[str, str] = {}
    directory: str = "/"
    new_directories: Sequence[str] = ()  # to be made first
    user: str = ""  # whose HOME it gets. It runs as root, the only user that is mapped
    mounts: Sequence[Mount] = ()


class CommandContainer(NamedTuple):
    container: Container
    exchange: Path  # mounted at EXCHANGE
    command: FailedCommand  # as `debug` repeats it


@contextmanager
def container_for(root: Root, command: ShellCommand) -> Iterator[CommandContainer]:
    """After a block that succeeds, the root has nothing but what the command wrote."""
    exchange = Path(tempfile.mkdtemp(prefix="command-", dir=root.work))
    passed, lent = _passed_variables(command.passed, exchange)
    mounts = [Mount(str(exchange), EXCHANGE, writable=True), *command.mounts]
    points = [*((mount.target, os.path.isdir(mount.source)) for mount in mounts), *MOUNT_POINTS]
    directories = [*command.new_directories, command.directory]
    prepared = root.call(prepare_for_command, directories, command.user, points)
    mounts = [
        one._replace(target=path) for one, path in zip(mounts, prepared.targets, strict=False)
    ]

    image_env = command.image_env
    env = {"HOME": prepared.home, **(image_env or {}), **passed, **command.env}
    words = command.words
    if command.script:
        (exchange / "script").write_bytes(os.fsencode(command.script))
        (exchange / "script").chmod(0o755)
        words = [f"{EXCHANGE}/script"]
    unwanted = () if image_env is None else (*_OF_THE_RUNTIME, *prepared.variables)
    lines = [
        f": >{EXCHANGE}/{STARTED_FILE}",
        f"command unset {' '.join(unwanted)} 2>/dev/null; export PATH",
        *export_lines(env),
        f"cd {shlex.quote(command.directory)} && unset OLDPWD && exec {shlex.join(words)}",
    ]
    # The variables go through a file, since every user of the node can see a process's arguments.
    (exchange / "command.sh").write_bytes(os.fsencode("\n".join(lines) + "\n"))
    container = Container(
        f"exec /bin/sh {EXCHANGE}/command.sh",
        arguments=[],
        mounts=[*mounts, *lent],
        for_job=False,
        variables={"SHELL": "/bin/sh"},  # Enroot starts that, and bash would read BASH_ENV
        is_like_dockers=True,
    )
    yield CommandContainer(container, exchange, FailedCommand(words, env, command.directory))
    root.call(clean_up_after_command, prepared.temporary)
    remove_tree(exchange)


def export_lines(env: Mapping[str, str]) -> list[str]:
    """`command` keeps a variable that the shell holds read-only from ending the script."""
    names = filter(VARIABLE.fullmatch, env)
    return [f"command export {name}={shlex.quote(env[name])} 2>/dev/null" for name in names]


def _passed_variables(
    variables: Mapping[str, str], exchange: Path
) -> tuple[dict[str, str], list[Mount]]:
    passed = {
        name: value
        for name, value in variables.items()
        if name not in CERTIFICATES or os.path.exists(value)
    }
    move_passwords_to_netrc(passed, exchange / "netrc")
    return mount_variables(passed, EXCHANGE)
