"""Turns an answer and the user's options into an `srun` line, for pyxis or for `fatsqsh enter`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import context, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import LOGIN_HOME
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.files import unique
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.options import BuilderJobOptions, PyxisSwitches, flag_of
from fatsqsh.core.request import Answer, Launcher, Request, digest
from fatsqsh.core.values import Values, read_flags_and_variables, read_options
from fatsqsh.launch.carried import as_variables, carry
from fatsqsh.launch.container_options import (
    OWN_LINE,
    for_pyxis_alone,
    read_container_options,
    split_container_options,
    stay_yourself_under_pmix,
    variable_of,
    with_variables,
)
from fatsqsh.launch.gpus import GPU_VARIABLES
from fatsqsh.launch.job import (
    JOB_RECORD,
    KERNEL_DIRECTORY,
    NEXT_PROLOG,
    SCRIPT,
    START,
    hook_variables,
    job_inputs,
)
from fatsqsh.launch.job_record import JobRecord
from fatsqsh.launch.view import UNMOUNTABLE
from fatsqsh.slurm.builder_job import Builder
from fatsqsh.slurm.control import Ending, job_state, value_in
from fatsqsh.slurm.site import site_setting, uses_pmix

_PYXIS_PREFIX = "PYXIS_CONTAINER_"
_OVERRIDDEN_VARIABLES = tuple(
    _PYXIS_PREFIX + name for name in ("IMAGE", "ENV", "MOUNTS", "NAME", "READONLY", "WRITABLE")
)

# fatsqsh needs these on a node, to find Enroot and the user's settings.
_NEEDED_BY_ENTER = ("HOME", "PATH")

# A job that is requeued keeps its id, and another cluster on the same nodes may repeat one.
_RUN_VARIABLES = ("SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT")
_LINKS_IN_CONTAINER = "/tmp/.fatsqsh-links"
_SPACE = re.compile(r"\s")


class SrunLine(NamedTuple):
    """The line is `srun`, `options`, `command` and then the user's command."""

    options: list[str]
    command: list[str]
    variables: dict[str, str]
    uses_pyxis: bool = True

    def environment(self) -> dict[str, str]:
        """srun's environment, without the PYXIS_CONTAINER_* variables that our options replace."""
        kept = {}
        for name, value in context.environ().items():
            is_for_pyxis = name.startswith(_PYXIS_PREFIX)
            if name not in _OVERRIDDEN_VARIABLES and (self.uses_pyxis or not is_for_pyxis):
                kept[name] = value
        return kept | self.variables


def check_options(options: Sequence[str]) -> None:
    if any(option.partition("=")[0] == "--container-image" for option in options):
        advice = "fatsqsh chooses the image; give yours as --base"
        raise UsageError(f"--container-image cannot be passed to srun: {advice}")


def own_line(request: Request, answer: Answer, with_secrets: bool) -> SrunLine:
    """What a launcher puts into its own srun line. Without secrets, that may be printed."""
    # Such a line asks for a writable image in so many words, and is root unless PMIx forbids that.
    switches = ["--container-writable"]
    if answer.skip_install:
        if not uses_pmix([]):
            switches.append("--container-remap-root")
        return pyxis_line(request, answer, switches, with_secrets)
    if setting := for_pyxis_alone([]):
        problem = f"{setting} needs pyxis, and {request.key} has no image that pyxis can start"
        raise Failure(Cause.MISSING, f"{problem}; leave it out, or use `fatsqsh srun`")
    given = read_flags_and_variables(PyxisSwitches, {})
    for name in ("container_remap_root", "container_mount_home"):
        if (is_on := getattr(given, name)) is not None:
            switches.append(flag_of(name if is_on else f"no_{name}"))
    try:
        values = read_options(BuilderJobOptions, {})
    except (Failure, UsageError):  # the call has reported it, or has passed --no-config
        values = read_flags_and_variables(BuilderJobOptions, {})
    program = values.builder_command or Builder().builder_command
    # Either of these would have pyxis start a container around `fatsqsh enter`.
    starters = [name for name in map(variable_of, ("image", "name")) if name in context.environ()]
    variables = {OWN_LINE: f"/dev/shm/fatsqsh-{unique()}{unique()}", **dict.fromkeys(starters, "")}
    line = enter_line(request, answer, False, switches, program, with_secrets, variables)
    return _with_our_prolog(line)


def pyxis_line(
    request: Request,
    result: Answer,
    options: Sequence[str] = (),
    with_secrets: bool = True,
) -> SrunLine:
    """The srun line for pyxis. Without secrets, the job inherits them from srun's environment."""
    variables, view = job_inputs(request, result, result.stack_paths or [Path(result.base)])
    mounts = list(view.mounts)
    if request.settings.kernel_cache and "--container-readonly" in options:
        mounts.append(Mount("tmpfs", KERNEL_DIRECTORY, writable=True))
    if request.job:
        variables |= {LOGIN_HOME: "HOME=/root", **hook_variables(request)}
    job_env = repr(request.recipe.job_env)
    if not with_secrets and mask_urls(job_env) != job_env:
        del variables[SCRIPT]

    # Only the last of a repeated option reaches the node, so merge the user's values with ours.
    given = list(options)
    container_env = _pop_option(given, "--container-env", "PYXIS_CONTAINER_ENV")
    container_mounts = _pop_option(given, "--container-mounts", "PYXIS_CONTAINER_MOUNTS")
    names = _pop_option(given, "--container-name", "PYXIS_CONTAINER_NAME")

    # These override the image's variables. Not the script: pyxis cannot take line breaks here.
    container_env += [*result.variables(), *GPU_VARIABLES, *hook_variables(request)]
    container_mounts[:0] = (_for_pyxis(mount, request) for mount in mounts)
    added = [f"--container-image={result.image}", "--kill-on-bad-exit=1"]
    added.append(f"--container-env={','.join(container_env)}")
    if container_mounts:
        added.append(f"--container-mounts={without_spaces(','.join(container_mounts))}")
    job = value_in(given, "--jobid") or context.environ().get("SLURM_JOB_ID")
    name = container_name(names, job, result)
    if name:
        added.append(f"--container-name={name}")
    added += take_export(given, [*variables, SCRIPT], with_secrets)
    return SrunLine(
        [*added, *given], ["/bin/sh", "-c", START, "fatsqsh", *view.command([])], variables
    )


def _for_pyxis(mount: Mount, request: Request) -> str:
    if UNMOUNTABLE.search(mount.source + mount.target):
        problem = f'pyxis cannot mount {mount.source} on {mount.target}: one of ,:$`" is in the way'
        raise UsageError(f"{problem}; use --launcher enroot")
    source = mount.source
    flags = [] if mount.writable else ["ro"]
    if mount.is_optional and request.job and not _SPACE.search(source):
        # pyxis fails on a node that lacks an absolute source, and leaves a relative one to Enroot.
        depth = max(len(Path(directory).parts) for directory in (request.job.directory, "/tmp"))
        source = "/".join([".."] * (depth - 1)) + source
        flags += ["nofail", "silent"]
    return ":".join(filter(None, [source, mount.target, "+".join(flags)]))


def with_job_record(line: SrunLine, record: JobRecord) -> SrunLine:
    """Have srun's prolog record the new job, whose id and start pyxis tells us in no other way."""
    variables = {JOB_RECORD: record.as_text(), f"{JOB_RECORD}_PYTHON": sys.executable}
    return _with_our_prolog(line._replace(variables=line.variables | variables))


def _with_our_prolog(line: SrunLine) -> SrunLine:
    script = Path(__file__).with_name("srun-prolog.sh")
    if not os.access(script, os.X_OK):
        raise Failure(Cause.SLURM, f"{script} is not executable; install fatsqsh again")
    options = list(line.options)
    replaced = _pop_option(options, "--prolog", "SLURM_PROLOG") or [site_setting("SrunProlog")]
    options.insert(0, f"--prolog={script}")
    return line._replace(options=options, variables=line.variables | {NEXT_PROLOG: replaced[-1]})


def join_line(job: str, options: Sequence[str], program: Sequence[str]) -> SrunLine:
    """A step of a running job, whose one task joins the container on its node."""
    state = job_state(job)
    if state and state.state == Ending.FORGOTTEN:
        raise Failure(Cause.SLURM, f"Slurm knows no job {job}; it may have ended")
    if state and state.state != "RUNNING":
        raise Failure(Cause.SLURM, f"job {job} is {state}, so it has no container to join")
    ours = ["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none"]
    command = [*program, "enter", "--join", "--"]
    return SrunLine([*ours, *options], command, {}, uses_pyxis=False)


def take_export(options: list[str], needed: Sequence[str], with_values: bool) -> list[str]:
    """Take any --export out of `options`, and return one that lets the `needed` through too."""
    exports = _pop_option(options, "--export", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV")
    if not exports:
        return []
    return [f"--export={_widen_export(exports[-1], list(dict.fromkeys(needed)), with_values)}"]


def _widen_export(user_export: str, needed: list[str], with_values: bool) -> str:
    """The user's value of --export, widened to let the `needed` variables through."""
    if user_export.upper() == "ALL":
        return user_export
    if user_export.upper() in ("NONE", "NIL"):
        return ",".join(needed)
    items = user_export.split(",")
    if not with_values:
        # The list comes from `sbatch --export`, which has set these variables in the job already.
        items = [item.partition("=")[0] for item in items]
    return ",".join([*items, *needed])


def _pop_option(options: list[str], flag: str, *variables: str) -> list[str]:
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


def choose_launcher(values: Values, pyxis_flag: str | None) -> Launcher:
    """`pyxis_flag` is an option that only pyxis has."""
    asked: Launcher | None = values.launcher
    if asked and asked is not Launcher.AUTO:
        return asked
    needs_pyxis = values.layered is False or (pyxis_flag and not values.is_a_flag("layered"))
    return Launcher.PYXIS if needs_pyxis and not lacks_pyxis() else Launcher.ENROOT


def with_switches(options: Sequence[str], values: Values) -> list[str]:
    """`options`, with the user and the root spelled out, so that no site's default decides them."""
    given = [word for word in options if word != "--container-readonly"]
    stay_yourself_under_pmix(values, lambda: uses_pmix(given))
    is_writable = values.container_writable if len(given) == len(options) else False
    if is_writable is None:  # what is written to a named or a saved container is not lost
        is_writable = any(
            value_in(given, f"--container-{name}") or context.environ().get(variable_of(name))
            for name in ("name", "save")
        )
    return [
        "--container-writable" if is_writable else "--container-readonly",
        "--container-remap-root" if values.container_remap_root else "--no-container-remap-root",
        "--no-container-mount-home",  # Enroot's own mount would cover the image's /root
        *given,
    ]


def lacks_pyxis() -> bool:
    """Looks for pyxis's options in `srun --help`. False if srun prints no help."""
    text = process.capture(["srun", "--help"], context.environ()).stdout
    return "--ntasks" in text and "--container-image" not in text


def container_words(options: Sequence[str]) -> list[str]:
    """pyxis's options from its variables and from `options`. Raises if `enter` would refuse one."""
    words, _ = split_container_options(options)
    read_container_options(words)
    return with_variables(words)


def enter_line(
    request: Request,
    answer: Answer,
    strict: bool,
    options: Sequence[str],
    program: Sequence[str],
    with_secrets: bool = True,
    more_variables: Mapping[str, str] = {},
) -> SrunLine:
    """The srun line for `fatsqsh enter`. `program` is the command that runs fatsqsh on a node."""
    carried = carry(request, answer, with_secrets)
    variables = {**as_variables(carried), **more_variables}
    _, given = split_container_options(options)
    needed = [*variables, *_NEEDED_BY_ENTER, *carried.inherited]
    added = ["--kill-on-bad-exit=1", *take_export(given, needed, with_secrets)]
    strictness = "--strict" if strict else "--no-strict"
    command = [*program, "enter", "--no-config", strictness, *container_words(options), "--"]
    return SrunLine([*added, *given], command, variables, uses_pyxis=False)


def container_name(user_names: Sequence[str], job: str | None, result: Answer) -> str | None:
    """The user's last --container-name, with a suffix for this job and image.

    Without the suffix, pyxis would reuse an existing container of that name, whatever the image.
    """
    if not user_names:
        return None
    name, colon, flags = user_names[-1].partition(":")
    if job:
        run = [context.environ().get(variable) for variable in _RUN_VARIABLES]
        mark = digest([result.key, result.build, result.skip_install, *run])
        return f"{name}-{job}-{mark}{colon}{flags}"
    if "PYXIS_CONTAINER_NAME" in context.environ():
        return f"{name}-{unique()}"  # a launcher's srun would otherwise inherit the plain name
    # This step is the only one of its job. Without a name, pyxis removes the container after it.
    return None


def without_spaces(mounts: str) -> str:
    """A value of --container-mounts, with a symbolic link for each path that has a space.

    pyxis writes a space as \\040, which Enroot's musl builds up to 4.1.2 do not decode.
    """
    if not _SPACE.search(mounts):
        return mounts
    home = context.environ().get("HOME", "")
    links = Path(home, ".cache/fatsqsh/links")
    if not links.is_absolute() or re.search(r"[\s,:]", home):
        return mounts
    try:
        entries = [_linked_mount(entry, links) for entry in mounts.split(",")]
    except OSError:
        return mounts  # other builds of Enroot take them as they are
    if any(_LINKS_IN_CONTAINER in entry for entry in entries):
        # Enroot follows a link in a target within the container, so the links must be there first.
        entries.insert(0, f"{links}:{_LINKS_IN_CONTAINER}:ro")
    return ",".join(entries)


def _linked_mount(entry: str, links: Path) -> str:
    if not _SPACE.search(entry) or re.search(r"[$\\]", entry):
        return entry  # pyxis expands the entry in a shell, so the path is not known here
    source, _, rest = entry.partition(":")
    target, colon, flags = rest.partition(":")
    target = target or source
    if _SPACE.search(source):
        source = str(_link(os.path.abspath(source), links))
    if _SPACE.search(target):
        target = f"{_LINKS_IN_CONTAINER}/{_link(os.path.join('/', target), links).name}"
    return f"{source}:{target}{colon}{flags}"


def _link(path: str, links: Path) -> Path:
    link = links / digest(path)
    links.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(path)
    return link
