"""Turns a result and the user's options into an `srun` line for pyxis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache.layout import unique
from fatsqsh.launch.job import START, job_inputs
from fatsqsh.model.request import Request
from fatsqsh.model.result import Result
from fatsqsh.support import context
from fatsqsh.support.errors import UsageError

_REFUSED = {
    "--container-image": "fatsqsh chooses the image; give yours as --base",
    "--container-readonly": "a fallback has to install; leave it out",
}
_OVERRULED = [
    f"PYXIS_CONTAINER_{name}" for name in ("IMAGE", "ENV", "MOUNTS", "NAME", "READONLY", "WRITABLE")
]


class Step(NamedTuple):
    command: list[str]
    env: dict[str, str]


def check_options(options: Sequence[str]) -> None:
    for flag in (option.partition("=")[0] for option in options):
        if flag in _REFUSED:
            raise UsageError(f"{flag} cannot be passed to srun: {_REFUSED[flag]}")


def step(request: Request, result: Result, options: Sequence[str], command: Sequence[str]) -> Step:
    variables, mounts = job_inputs(request, result)
    theirs = list(options)
    # Of a repeated option, only the last reaches the node. The script has line breaks, which pyxis cannot take here.
    lists = {
        "--container-env": [
            *_take(theirs, "--container-env", "PYXIS_CONTAINER_ENV"),
            *result.variables(),
        ],
        "--container-mounts": _take(theirs, "--container-mounts", "PYXIS_CONTAINER_MOUNTS"),
    }
    lists["--container-mounts"] += [f"{mount.source}:{mount.target}:ro" for mount in mounts]
    if export := _take(theirs, "--export", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV")[-1:]:
        names = [] if export[0].upper() in ("NONE", "NIL") else export
        lists["--export"] = names if export[0].upper() == "ALL" else [*names, *variables]
    # With the name of a container that an earlier job left, pyxis would silently run that one's root.
    if names := _take(theirs, "--container-name", "PYXIS_CONTAINER_NAME"):
        lists["--container-name"] = [f"{names[-1].partition(':')[0]}-{unique()}"]
    # The same flags on a hit, so that CMD cannot come to depend on which of the two it got. The user's come later.
    ours = [f"--container-image={result.image}", "--container-writable", "--container-remap-root"]
    ours += [
        "--kill-on-bad-exit=1",
        *(f"{flag}={','.join(items)}" for flag, items in lists.items() if items),
    ]
    env = {name: value for name, value in context.environ().items() if name not in _OVERRULED}
    return Step(
        ["srun", *ours, *theirs, "/bin/sh", "-c", START, "fatsqsh", *command], env | variables
    )


def _take(options: list[str], flag: str, *variables: str) -> list[str]:
    """Remove `flag` from `options` and return its values, or else that of the first variable that is set."""
    values = []
    while found := [index for index, word in enumerate(options) if word.partition("=")[0] == flag]:
        _, joined, value = options.pop(found[0]).partition("=")
        values.append(value if joined or found[0] == len(options) else options.pop(found[0]))
    return (
        list(filter(None, values))
        or [context.environ()[name] for name in variables if context.environ().get(name)][:1]
    )
