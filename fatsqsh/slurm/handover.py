"""How a request reaches a builder on another node: as variables, and a script that reads them.

Other users can see a job's arguments, but not its environment. Whatever is added to a request has
to be added here, or the builder arrives at another key.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.source_variables import HEADER_VARIABLE
from fatsqsh.launch.parts import in_parts, joined
from fatsqsh.model.request import Request, Settings
from fatsqsh.resolve import handed_over
from fatsqsh.resolve.handed_over import HandedOver
from fatsqsh.slurm.control import client_environment
from fatsqsh.sources.checkout import keep_snapshot
from fatsqsh.support import context

# The script first checks that its node computes our key, and so sees the same base and tarball.
# With `exec`, Slurm's SIGTERM at the time limit leaves fatsqsh the time to clean up.
_SCRIPT = """#!/bin/sh
exec >>"$FATSQSH_BUILDER_LOG" 2>&1
fatsqsh_recipe={recipe}
key=$(printf %s "$fatsqsh_recipe" | {command} key {options}) || {{
    echo 'fatsqsh: the builder cannot run fatsqsh on its node;' \\
        'name one that runs there with --builder-command'
    exit 1
}}
[ "$key" = {key} ] || {{
    echo "fatsqsh: the builder's key is $key, not {key};" \\
        'a local base or tarball must be on a shared file system'
    exit 1
}}
exec {command} build --strict --format json {options} <<END
$fatsqsh_recipe
END
"""


class Handover(NamedTuple):
    script: str
    environment: dict[str, str]


def hand_over(request: Request, command: Sequence[str], log: Path) -> Handover:
    """`command` runs fatsqsh on the builder's node, and its output goes to `log`."""
    recipe = in_parts("FATSQSH_BUILDER_RECIPE", request.recipe.text)
    script = _SCRIPT.format(
        recipe=joined(recipe),
        command=shlex.join(command),
        options=shlex.join(_options(request)),
        key=request.key,
    )
    handed = in_parts(handed_over.VARIABLE, _handed_over(request).dumps())
    return Handover(script, _environment(request, log) | recipe | handed)


def _handed_over(request: Request) -> HandedOver:
    """Without a snapshot the builder reads the checkout, and the key shows if it has changed."""
    if request.checkout and keep_snapshot(request):
        return HandedOver(request.checkout.content, request.recipe.additions)
    return HandedOver(additions=request.recipe.additions)


def _options(request: Request) -> list[str]:
    options = ["--recipe=/dev/stdin"]
    options += [f"--profile={name}" for name in request.recipe.profiles]
    if request.settings.refresh:
        options.append("--refresh")
    return options


def _environment(request: Request, log: Path) -> dict[str, str]:
    """The caller's variables, with those of fatsqsh replaced by what this request says."""
    inherited = {
        name: value
        for name, value in client_environment().items()
        if not name.startswith("FATSQSH_")
    }
    ours = {
        "FATSQSH_BASE": request.base.address,
        "FATSQSH_TARBALL": request.tarball and request.tarball.address,
        HEADER_VARIABLE: context.environ().get(HEADER_VARIABLE),
        "FATSQSH_SOURCE": request.checkout and request.checkout.path,
        "FATSQSH_TARBALL_ID": request.tarball_id,
        "FATSQSH_SHA256": request.sha256,
        "FATSQSH_ARCH": request.arch,
        "FATSQSH_BUILDER_LOG": log,
        **settings_variables(request.settings),
    }
    return inherited | {name: str(value) for name, value in ours.items() if value}


def settings_variables(settings: Settings) -> dict[str, object]:
    """The variable of each setting, with a value that the command line reads back the same."""
    return {
        "FATSQSH_CACHE_DIR": settings.cache_dir,
        "FATSQSH_WORK_DIR": settings.work_dir,
        "FATSQSH_RUNTIME": settings.runtime,
        "FATSQSH_METHOD": settings.method,
        "FATSQSH_REFRESH": settings.refresh,
        "FATSQSH_LAYERED": settings.layered,
        "FATSQSH_UNPACK": settings.unpack,
        "FATSQSH_LOCK_TIMEOUT": _duration(settings.lock_timeout),
        "FATSQSH_BUILD_TIMEOUT": _duration(settings.build_timeout),
        "FATSQSH_CACHE_TIMEOUT": _duration(settings.cache_timeout),
        "FATSQSH_NETWORK_TIMEOUT": _duration(settings.network_timeout),
        "FATSQSH_TAKEOVER_AFTER": _duration(settings.takeover_after),
        "FATSQSH_RETRY_AFTER": _duration(settings.retry_after),
        "FATSQSH_DEPS_MAX_AGE": _duration(settings.deps_max_age),
        "FATSQSH_MAX_UNPACKED_SIZE": settings.max_unpacked_size,
        "FATSQSH_MAX_MEMBERS": settings.max_members,
    }


def _duration(seconds: float) -> str:
    return f"{seconds:f}s"
