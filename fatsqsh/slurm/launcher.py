"""Chooses what starts a step's containers, and writes the `srun` line for our own launcher."""

from __future__ import annotations

from collections.abc import Sequence

from fatsqsh.guest.variables import passed_variables
from fatsqsh.launch.carried import carry
from fatsqsh.launch.container_options import (
    options_in_variables,
    read_container_options,
    split_container_options,
)
from fatsqsh.model.request import Launcher, Request
from fatsqsh.slurm.step import Step, take_export
from fatsqsh.support import context, process

# What a task that falls back needs of the caller, besides the installer's variables.
_FOR_A_FALLBACK = ("HOME", "PATH", "NETRC", "FATSQSH_TARBALL_HEADER")


def choose_launcher(asked: Launcher | None, layered: bool) -> Launcher:
    if asked in (Launcher.PYXIS, Launcher.ENROOT):
        return asked
    if layered or lacks_pyxis():
        return Launcher.ENROOT
    return Launcher.PYXIS


def lacks_pyxis() -> bool:
    """srun lists its plugins' options in its help. False also where it gives no help."""
    text = process.capture(["srun", "--help"], context.environ()).stdout
    return "--ntasks" in text and "--container-image" not in text


def container_words(options: Sequence[str]) -> list[str]:
    """pyxis's options among srun's, after those in its variables. Refuses what `enter` would."""
    words, _ = split_container_options(options)
    read_container_options(words)
    given = {word.partition("=")[0] for word in words}
    return [*(one for one in options_in_variables() if one.partition("=")[0] not in given), *words]


def step_through_enter(request: Request, options: Sequence[str], program: Sequence[str]) -> Step:
    """`program` runs fatsqsh on a node."""
    variables = carry(request)
    _, theirs = split_container_options(options)
    names = [*request.recipe.install.passed_names, *_FOR_A_FALLBACK]
    needed = [*variables, *passed_variables(context.environ(), names)]
    ours = ["--kill-on-bad-exit=1", *take_export(theirs, needed, with_values=True)]
    command = [*program, "enter", "--no-strict", *container_words(options), "--"]
    return Step([*ours, *theirs], command, variables, uses_pyxis=False)
