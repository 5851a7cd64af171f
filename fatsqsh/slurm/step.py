"""Turns a result and the user's options into an `srun` line for pyxis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.launch.job import SCRIPT, START, job_inputs, printable_job_inputs
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer
from fatsqsh.runtime.protocol import Mount
from fatsqsh.slurm import pyxis
from fatsqsh.slurm.words import value_in
from fatsqsh.support import context
from fatsqsh.support.errors import UsageError

_REFUSED = {
    "--container-image": "fatsqsh chooses the image; give yours as --base",
    "--container-readonly": "a fallback has to install; leave it out",
}
_PYXIS_VARIABLES = "PYXIS_CONTAINER_"
_OVERRULED = tuple(
    _PYXIS_VARIABLES + name for name in ("IMAGE", "ENV", "MOUNTS", "NAME", "READONLY", "WRITABLE")
)
# A hit gets these too, so that a command cannot come to depend on which of the two it got.
_ALWAYS = ("--container-writable", "--container-remap-root", "--kill-on-bad-exit=1")


class Step(NamedTuple):
    """The line is `srun`, `options`, `command` and then the user's command."""

    options: list[str]
    command: list[str]
    variables: dict[str, str]
    uses_pyxis: bool = True

    def environment(self) -> dict[str, str]:
        """The caller's variables and ours, without those that `options` stand in for."""
        kept = {}
        for name, value in context.environ().items():
            is_for_pyxis = name.startswith(_PYXIS_VARIABLES)
            if name not in _OVERRULED and (self.uses_pyxis or not is_for_pyxis):
                kept[name] = value
        return kept | self.variables


def check_options(options: Sequence[str]) -> None:
    for option in options:
        flag = option.partition("=")[0]
        if flag in _REFUSED:
            raise UsageError(f"{flag} cannot be passed to srun: {_REFUSED[flag]}")


def step(
    request: Request,
    result: Answer,
    options: Sequence[str] = (),
    with_secrets: bool = True,
    shared: Sequence[Mount] = (),
) -> Step:
    """Without secrets, the job is left to inherit them from the environment of srun.

    `shared` are directories that the command may write to. The user's own mounts lie over them.
    """
    inherited: list[str] = []
    if with_secrets:
        variables, mounts = job_inputs(request, result)
    else:
        variables, mounts, inherited = printable_job_inputs(request, result)

    # Of a repeated option only the last reaches the node, so the user's values join ours.
    theirs = list(options)
    container_env = _take(theirs, "--container-env", "PYXIS_CONTAINER_ENV")
    container_mounts = _take(theirs, "--container-mounts", "PYXIS_CONTAINER_MOUNTS")
    names = _take(theirs, "--container-name", "PYXIS_CONTAINER_NAME")

    # These beat the image's own variables. pyxis cannot take one with line breaks, as the script.
    container_env += [*result.variables(), *inherited]
    container_mounts[:0] = [f"{mount.source}:{mount.target}" for mount in shared]
    container_mounts += [f"{mount.source}:{mount.target}:ro" for mount in mounts]
    ours = [f"--container-image={result.image}", *_ALWAYS]
    if "--no-container-remap-root" in theirs:  # pyxis refuses to be told both
        ours.remove("--container-remap-root")
    ours.append(f"--container-env={','.join(container_env)}")
    if container_mounts:
        ours.append(f"--container-mounts={pyxis.without_spaces(','.join(container_mounts))}")
    job = value_in(theirs, "--jobid") or context.environ().get("SLURM_JOB_ID")
    name = pyxis.container_name(names, job, result)
    if name:
        ours.append(f"--container-name={name}")
    elif pyxis.must_be_told_to_unpack(result, theirs):
        ours.append(pyxis.UNPACK_OPTION)
        variables |= pyxis.unpack_variables(result)
    ours += take_export(theirs, [*variables, SCRIPT, *inherited], with_secrets)
    return Step([*ours, *theirs], ["/bin/sh", "-c", START, "fatsqsh"], variables)


def take_export(options: list[str], needed: Sequence[str], with_values: bool) -> list[str]:
    """Take any --export out of `options`, and return one that lets the `needed` through too."""
    exports = _take(options, "--export", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV")
    if not exports:
        return []
    return [f"--export={_export(exports[-1], list(dict.fromkeys(needed)), with_values)}"]


def _export(theirs: str, needed: list[str], with_values: bool) -> str:
    """The user's value of --export, widened to let the `needed` variables through."""
    if theirs.upper() == "ALL":
        return theirs
    if theirs.upper() in ("NONE", "NIL"):
        return ",".join(needed)
    items = theirs.split(",")
    if not with_values:
        # The list comes from `sbatch --export`, which has set these variables in the job already.
        items = [item.partition("=")[0] for item in items]
    return ",".join([*items, *needed])


def _take(options: list[str], flag: str, *variables: str) -> list[str]:
    """Remove `flag` from `options` and return its values, or else the first set variable's."""
    values = []
    others = []
    words = iter(options)
    for word in words:
        if word == flag:
            values.append(next(words, ""))
        elif word.startswith(f"{flag}="):
            values.append(word.partition("=")[2])
        else:
            others.append(word)
    options[:] = others
    if any(values):
        return [value for value in values if value]
    for name in variables:
        if context.environ().get(name):
            return [context.environ()[name]]
    return []
