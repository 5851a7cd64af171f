"""Parses pyxis's --container-* options, which `fatsqsh enter` accepts with the same meaning."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import context
from fatsqsh.core.errors import UsageError
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.values import Values

_WITH_VALUE = ("mounts", "workdir", "env", "name")
_SWITCHES = ("mount-home", "remap-root", "entrypoint")
_WRITABLE_FLAGS = {"--container-writable": True, "--container-readonly": False}
_VARIABLES_FOR_PYXIS_ALONE = ("save", "unshare", "entrypoint-log")
# Set by the API for a launcher's own srun line, which may add options that are meant for pyxis.
# Its value begins the name of the file in which slurm/srun-prolog.sh brings those to a node.
OWN_LINE = "FATSQSH_CARRIED_OWN_LINE"
_SPANK_PREFIX = "_SLURM_SPANK_OPTION_pyxis_"
# What pyxis takes as a mount's source, besides a path.
_SPECIAL_SOURCES = {"tmpfs": "x-create=dir", "umount": "x-detach"}


class ContainerOptions(NamedTuple):
    mounts: tuple[Mount, ...] = ()
    workdir: str = ""
    env: tuple[str, ...] = ()  # the variables in which the job's value beats the image's
    name: str = ""
    # These three are None unless they were given.
    mount_home: bool | None = None
    remap_root: bool | None = None
    writable: bool | None = None
    entrypoint: bool = False

    @property
    def is_writable(self) -> bool:
        """Steps share a named container in order to see each other's files."""
        return bool(self.name) if self.writable is None else self.writable

    def with_switches(self, values: Values) -> ContainerOptions:
        """These switches are also options of ours, and so have variables and settings."""
        return self._replace(
            mount_home=values.container_mount_home,
            remap_root=values.container_remap_root,
            writable=values.container_writable,
        )


def stay_yourself_under_pmix(values: Values, uses_pmix: Callable[[], bool]) -> None:
    """A PMIx server refuses a client that calls itself root, so only the flag makes one root."""
    if values.container_remap_root and not values.is_a_flag("container_remap_root") and uses_pmix():
        values.container_remap_root = False


def is_container_option(word: str) -> bool:
    return word.startswith(("--container-", "--no-container-"))


def split_container_options(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """pyxis's options, each as one word, and the other words."""
    ours = []
    others = []
    remaining = iter(words)
    for word in remaining:
        if word.removeprefix("--container-") in _WITH_VALUE and is_container_option(word):
            ours.append(f"{word}={next(remaining, '')}")
        elif is_container_option(word):
            ours.append(word)
        else:
            others.append(word)
    return ours, others


def read_container_options(words: Sequence[str], values: Values | None = None) -> ContainerOptions:
    """`words` come from `split_container_options`, and beat `values` and pyxis's variables."""
    options = ContainerOptions().with_switches(values) if values else ContainerOptions()
    for word in with_variables(words):
        options = _with_option(options, word)
    return options


def with_variables(words: Sequence[str]) -> list[str]:
    """`words`, after the options that only pyxis's variables give."""
    given = {word.partition("=")[0] for word in words}
    return [*(one for one in _options_in_variables() if one.partition("=")[0] not in given), *words]


def for_pyxis_alone(words: Sequence[str]) -> str | None:
    """The first option or variable that `fatsqsh enter` could not follow as pyxis does."""
    for variable in map(variable_of, _VARIABLES_FOR_PYXIS_ALONE):
        if context.environ().get(variable):
            return variable
    for word in with_variables(words):
        if word.startswith("--container-mounts=") and "$" in word:  # pyxis expands it on the node
            return word
        try:
            _with_option(ContainerOptions(), word)
        except UsageError:
            return word
    return None


def own_options_file() -> Path | None:
    """The file with the options that a launcher gave srun for pyxis, if it gave any."""
    environ = context.environ()
    if OWN_LINE not in environ:
        return None
    file = Path(f"{environ[OWN_LINE]}.{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}")
    try:
        return file if file.lstat().st_uid == os.geteuid() else None
    except FileNotFoundError:
        return None


def options_in(file: Path) -> list[str]:
    """pyxis itself ignores these options, since their line has no image."""
    words = []
    for variable in os.fsdecode(file.read_bytes()).split("\0")[:-1]:
        name, _, value = variable.removeprefix(_SPANK_PREFIX).partition("=")
        flag = "--" + name.replace("_", "-")
        has_value = flag.removeprefix("--container-") in _WITH_VALUE
        words.append(f"{flag}={value}" if has_value else flag)
    return words


def _options_in_variables() -> Iterator[str]:
    """The other switches are options of ours, which read pyxis's variables themselves."""
    for name in (*_WITH_VALUE, "entrypoint"):
        value = context.environ().get(variable_of(name))
        if value and name in _WITH_VALUE:
            yield f"--container-{name}={value}"
        elif value and value.lower() in ("1", "true", "yes", "y"):
            yield f"--container-{name}"
        elif value:
            yield f"--no-container-{name}"


def variable_of(name: str) -> str:
    return "PYXIS_CONTAINER_" + name.replace("-", "_").upper()


def _with_option(options: ContainerOptions, word: str) -> ContainerOptions:
    flag, _, value = word.partition("=")
    name = flag.removeprefix("--no-container-").removeprefix("--container-")
    if word in _WRITABLE_FLAGS:
        return options._replace(writable=_WRITABLE_FLAGS[word])
    if name in _SWITCHES and word == flag:
        is_on = flag.startswith("--container-")
        return options._replace(**{name.replace("-", "_"): is_on})  # type: ignore[arg-type]
    if flag.removeprefix("--container-") not in _WITH_VALUE:
        raise UsageError(f"{flag} is for pyxis alone; leave it out, or use --launcher pyxis")
    if not value:
        raise UsageError(f"{flag} needs a value")
    items = [item for item in value.split(",") if item]
    if name == "mounts":
        return options._replace(mounts=(*options.mounts, *map(_parse_mount, items)))
    if name == "env":
        return options._replace(env=(*options.env, *items))
    if name == "workdir":
        return options._replace(workdir=value)
    if ":" in value:
        raise UsageError(f"the flags of {word} are for pyxis alone; give the name alone")
    return options._replace(name=value)


def _parse_mount(text: str) -> Mount:
    """SOURCE[:TARGET[:FLAGS]], with + between the flags."""
    source, target, flags = [*text.split(":", 2), "", ""][:3]
    target = target or source
    is_special = source in _SPECIAL_SOURCES
    if not (is_special or source.startswith(("/", "."))) or not target.startswith(("/", ".")):
        raise UsageError(f"--container-mounts: {text!r} needs paths that start with / or .")
    options = [_SPECIAL_SOURCES.get(source, "x-create=auto,rbind"), *filter(None, flags.split("+"))]
    if not is_special:
        source = os.path.abspath(source)
    target = os.path.normpath(os.path.join("/", target))
    return Mount(source, target, writable="ro" not in options, options=",".join(options))
