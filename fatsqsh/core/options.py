"""The options that the API and the command line share. Each is declared once.

A group of options is a TypedDict whose fields are `Annotated[type, Option(...)]`. That one
declaration gives the API its typed keywords, and the command line its flags and its help.

`cache_dir` is the keyword, `--cache-dir` the flag and `FATSQSH_CACHE_DIR` the variable.
"""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, NamedTuple, TypedDict, TypeVar

from fatsqsh.core import context
from fatsqsh.core.errors import UsageError
from fatsqsh.core.references import parse_arch, parse_sha256
from fatsqsh.core.request import Launcher, Method, RuntimeName
from fatsqsh.core.units import parse_count, parse_duration, parse_size

Choice = TypeVar("Choice", bound=str)
Record = TypeVar("Record", bound=NamedTuple)

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


# What a keyword accepts. None leaves the option to its variable.
Text = str | None
PathName = str | os.PathLike[str] | None
PathNames = PathName | Sequence[str | os.PathLike[str]]
Seconds = str | float | None
Amount = str | int | None
Several = str | Sequence[str] | None
Switch = bool | None

# The topics of the help.
INPUTS = "What goes into the image"
CACHE = "The cache"
BUILDING = "How to build"
LIMITS = "Time-outs and limits"
BUILDER = "The builder job"
CONTAINER = "The container"


class Option(NamedTuple):
    topic: str  # the heading under which the help lists it
    metavar: str  # what the help calls its value; empty for a switch
    help: str
    parse: Callable[[str], object] = str
    # What a bare number stands for, such as "s". None where the API takes no number.
    unit: str | None = None
    # Only for an option that repeats: how its variable holds several values.
    split: Callable[[str], list[str]] | None = None
    has_variable: bool = True
    # For an alias: the option whose variable is read and under whose name the value is stored.
    stands_for: str = ""
    is_on_by_default: bool = False  # only for a switch

    @property
    def is_switch(self) -> bool:
        return not self.metavar


class Values(SimpleNamespace):
    """The parsed options of one call. An unset option is None, False or an empty list."""

    def laid_over(self, defaults: Record) -> Record:
        """`defaults`, with each field replaced by the option of the same name if that is set."""
        record = defaults
        for name, value in vars(self).items():
            if name in record._fields and value not in (None, []):
                record = record._replace(**{name: value})
        return record


def options_in(group: type) -> dict[str, Option]:
    return {name: field.__metadata__[0] for name, field in group.__annotations__.items()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_options(group: type, given: Mapping[str, object]) -> Values:
    """Parse what was `given`, and take from the variables whatever is absent or None."""
    options = options_in(group)
    for name in given:
        if name not in options:
            raise UsageError(f"unknown option {name!r}; the choices are: {', '.join(options)}")
    values = Values()
    for name, option in options.items():
        setattr(values, option.stands_for or name, _read(name, option, given.get(name)))
    return values


def one_of(choices: Iterable[Choice]) -> Callable[[str], Choice]:
    """A parser that takes the text of a choice, and returns the choice."""
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> Choice:
        if text not in by_text:
            raise UsageError(f"{text!r} is not one of {', '.join(by_text)}")
        return by_text[text]

    return parse


def _read(name: str, option: Option, given: object) -> object:
    source = flag_of(name)
    variable = f"FATSQSH_{(option.stands_for or name).upper()}"
    text = context.environ().get(variable)
    try:
        if given is None and option.has_variable and text:
            source = variable
            given = text
            if option.split:
                given = option.split(text)
        return _parse(option, given)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{source}: {error}") from None


def _parse(option: Option, given: object) -> object:
    if option.is_switch:
        if given and isinstance(given, str):
            return one_of(_YES + _NO)(given.lower()) in _YES
        return option.is_on_by_default if given is None else bool(given)
    if option.split:
        if not isinstance(given, list | tuple):
            given = [given]
        texts = [_as_text(option, item) for item in given]
        return [option.parse(text) for text in texts if text]
    text = _as_text(option, given)
    if not text:
        return None
    return option.parse(text)


def _as_text(option: Option, given: object) -> str:
    """Spell a keyword's value as its flag would be, so that both pass the same checks."""
    if given is None:
        return ""
    if isinstance(given, str | os.PathLike):
        text = os.fsdecode(given)
        if "\0" in text:
            raise UsageError("it holds a NUL character")
        return text
    if option.unit is not None and type(given) is int:
        return f"{given}{option.unit}"
    if option.unit is not None and type(given) is float:
        return f"{given:f}{option.unit}"
    raise UsageError(f"its value cannot be of type {type(given).__name__}")


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _split_at_commas(text: str) -> list[str]:
    return text.split(",")


def _parse_timeout(text: str) -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise UsageError("it must be more than 0")
    return seconds


def duration(topic: str, help: str) -> Option:
    return Option(topic, "TIME", help, parse_duration, unit="s")


def _timeout(topic: str, help: str) -> Option:
    """A duration that cannot be 0."""
    return Option(topic, "TIME", help, _parse_timeout, unit="s")


def size(topic: str, help: str) -> Option:
    return Option(topic, "SIZE", help, parse_size, unit="")


def _count(topic: str, help: str) -> Option:
    return Option(topic, "N", help, parse_count, unit="")


class InputOptions(TypedDict, total=False):
    """The options that go into the key."""

    base: Annotated[PathName, Option(INPUTS, "IMAGE", "A .sqsh file or a registry image.")]
    tarball: Annotated[PathName, Option(INPUTS, "URL|PATH", "A tar, a zip or a single wheel.")]
    sha256: Annotated[
        Text, Option(INPUTS, "HEX", "The tarball's checksum; saves asking for it.", parse_sha256)
    ]
    tarball_id: Annotated[Text, Option(INPUTS, "NAME", "Stands for the URL in the key.", str.strip)]
    source: Annotated[PathName, Option(INPUTS, "DIR", "A checkout, in place of a tarball.")]
    live: Annotated[Switch, Option(INPUTS, "", "Mount the checkout; an edit is then a hit.")]
    package: Annotated[
        Several, Option(INPUTS, "SPEC", "One more package; repeats.", str.strip, split=shlex.split)
    ]
    requirements: Annotated[
        PathNames, Option(INPUTS, "FILE", "More packages; repeats.", split=shlex.split)
    ]
    recipe: Annotated[PathName, Option(INPUTS, "FILE", "What to install (default: detect it).")]
    profile: Annotated[
        Several,
        Option(INPUTS, "NAME", "A recipe's profile; repeats.", str.strip, split=_split_at_commas),
    ]
    arch: Annotated[Text, Option(INPUTS, "ARCH", "The architecture (this node's).", parse_arch)]


class CacheOptions(TypedDict, total=False):
    cache_dir: Annotated[
        PathName, Option(CACHE, "DIR", "The cache ($XDG_CACHE_HOME/fatsqsh).", _absolute)
    ]
    cache_timeout: Annotated[Seconds, _timeout(CACHE, "Longest wait for its file system (10s).")]


WORK_DIR = Option(BUILDING, "DIR", "Node-local scratch for a build.", _absolute)


class NodeOptions(CacheOptions, total=False):
    runtime: Annotated[
        Text,
        Option(BUILDING, "auto|enroot|bwrap", "auto prefers Enroot.", one_of(RuntimeName)),
    ]
    work_dir: Annotated[PathName, WORK_DIR]


LAUNCHER = Option(BUILDING, "auto|pyxis|enroot|hook", "What will start it.", one_of(Launcher))


class RequestOptions(InputOptions, NodeOptions, total=False):
    launcher: Annotated[Text, LAUNCHER]
    method: Annotated[
        Text, Option(BUILDING, "auto|graft|plain", "auto grafts where it can.", one_of(Method))
    ]
    refresh: Annotated[
        Switch, Option(BUILDING, "", "Build again, every layer too.", has_variable=False)
    ]
    offline: Annotated[Switch, Option(BUILDING, "", "Do not ask if a URL or a tag has changed.")]
    layered: Annotated[Switch, Option(BUILDING, "", "Keep the layers, and make no fat image.")]
    retry_after: Annotated[Seconds, duration(BUILDING, "How long a failure is remembered (10m).")]
    deps_max_age: Annotated[Seconds, duration(BUILDING, "How long a layer is reused (24h).")]
    lock_timeout: Annotated[Seconds, duration(LIMITS, "Longest wait for another builder (45m).")]
    build_timeout: Annotated[Seconds, _timeout(LIMITS, "Longest build (2h).")]
    network_timeout: Annotated[Seconds, _timeout(LIMITS, "Longest silence of a server (30s).")]
    takeover_after: Annotated[Seconds, _timeout(LIMITS, "Longest silence of a builder (60s).")]
    max_unpacked_size: Annotated[Amount, size(LIMITS, "Limit on the unpacked tarball (200G).")]
    max_members: Annotated[Amount, _count(LIMITS, "Limit on the tarball's members (2000000).")]


class ImportOptions(NodeOptions, total=False):
    arch: Annotated[Text, options_in(RequestOptions)["arch"]]
    launcher: Annotated[Text, LAUNCHER]
    offline: Annotated[Switch, options_in(RequestOptions)["offline"]]
    lock_timeout: Annotated[Seconds, options_in(RequestOptions)["lock_timeout"]]
    network_timeout: Annotated[Seconds, options_in(RequestOptions)["network_timeout"]]


class LookupOptions(RequestOptions, total=False):
    # It has no variable, because `build` and the prologue export FATSQSH_KEY.
    key: Annotated[
        Text,
        Option(INPUTS, "KEY|NAME", "Exactly this entry or pin.", str.strip, has_variable=False),
    ]


UNPACK = Option(CONTAINER, "", "Unpack the image, for a job that reads much.")
READ_AHEAD = Option(CONTAINER, "", "Read ahead what earlier jobs read (on).", is_on_by_default=True)


class LaunchOptions(LookupOptions, total=False):
    unpack: Annotated[Switch, UNPACK]
    read_ahead: Annotated[Switch, READ_AHEAD]
    kernel_cache: Annotated[
        Switch, Option(CONTAINER, "", "Start with the kernels that earlier jobs compiled.")
    ]


PARTITION = Option(BUILDER, "NAME", "Its partition.")
ACCOUNT = Option(BUILDER, "NAME", "Its account.")
QOS = Option(BUILDER, "NAME", "Its quality of service.")
TIME = Option(BUILDER, "LIMIT", "Its time limit, as sbatch reads it.")
CPUS = _count(BUILDER, "Its CPUs (2).")
MEM = Option(BUILDER, "SIZE", "Its memory, as sbatch reads it.")


class BuilderOptions(RequestOptions, total=False):
    """The builder job's options that have the same names in `submit` and `srun`."""

    sbatch_arg: Annotated[
        Several,
        Option(BUILDER, "ARG", "As in --sbatch-arg=--nice; repeats.", split=shlex.split),
    ]
    builder_command: Annotated[
        Text, Option(BUILDER, "COMMAND", "How to run fatsqsh on its node.", shlex.split)
    ]
    timeout: Annotated[Seconds, duration(BUILDER, "Longest wait for it (1h).")]


class SubmitOptions(BuilderOptions, total=False):
    partition: Annotated[Text, PARTITION]
    account: Annotated[Text, ACCOUNT]
    qos: Annotated[Text, QOS]
    time: Annotated[Text, TIME]
    cpus: Annotated[Amount, CPUS]
    mem: Annotated[Text, MEM]
    no_wait: Annotated[Switch, Option(BUILDER, "", "Give its job id, and do not wait.")]
