"""The options that the API and the command line share. Each is declared once.

A group of options is a TypedDict whose fields are `Annotated[type, Option(...)]`. That one
declaration gives the API its typed keywords, and the command line its flags and its help.

`cache_dir` is the keyword, `--cache-dir` the flag, `FATSQSH_CACHE_DIR` the variable and `cache-dir`
the setting. core/values.py reads them.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, NamedTuple, TypedDict, TypeVar

from fatsqsh.core import context
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import user_name
from fatsqsh.core.job_setup import parse_mount, parse_variable
from fatsqsh.core.references import parse_arch, parse_sha256
from fatsqsh.core.request import Launcher, Method, RuntimeName
from fatsqsh.core.units import parse_count, parse_disk_share, parse_duration, parse_size

Choice = TypeVar("Choice", bound=str)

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
_USER_AND_IMAGE = "The user and the image, as in pyxis"
_PRUNING = "What to remove"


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
    default: bool | None = False  # only for a switch. None leaves it to the command
    # Only for a path: turns a setting's text and its file's directory into the flag's text.
    anchor: Callable[[str, Path], str] | None = None

    @property
    def is_switch(self) -> bool:
        return not self.metavar


def options_in(group: type) -> dict[str, Option]:
    return {name: field.__metadata__[0] for name, field in group.__annotations__.items()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def one_of(choices: Iterable[Choice]) -> Callable[[str], Choice]:
    """A parser that takes the text of a choice, and returns the choice."""
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> Choice:
        if text not in by_text:
            raise UsageError(f"{text!r} is not one of {', '.join(by_text)}")
        return by_text[text]

    return parse


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _path_in(text: str, directory: Path) -> str:
    user = context.environ().get("USER") or user_name(os.geteuid())  # the hook may be root
    return os.path.join(directory, os.path.expanduser(re.sub(r"\$USER\b|\$\{USER\}", user, text)))


def _base_in(text: str, directory: Path) -> str:
    is_path = text.startswith(("/", ".", "~")) or (text.endswith(".sqsh") and "://" not in text)
    return _path_in(text, directory) if is_path else text


def _tarball_in(text: str, directory: Path) -> str:
    return text if "://" in text else _path_in(text, directory)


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

    base: Annotated[
        PathName, Option(INPUTS, "IMAGE", "A .sqsh file or a registry image.", anchor=_base_in)
    ]
    tarball: Annotated[
        PathName, Option(INPUTS, "URL|PATH", "A tar, a zip or a single wheel.", anchor=_tarball_in)
    ]
    sha256: Annotated[
        Text, Option(INPUTS, "HEX", "The tarball's checksum; saves asking for it.", parse_sha256)
    ]
    tarball_id: Annotated[Text, Option(INPUTS, "NAME", "Stands for the URL in the key.", str.strip)]
    source: Annotated[PathName, Option(INPUTS, "DIR", "A checkout (the nearest project upwards).")]
    live: Annotated[
        Switch, Option(INPUTS, "", "Mount the checkout (on for run, srun, shell).", default=None)
    ]
    package: Annotated[
        Several, Option(INPUTS, "SPEC", "One more package; repeats.", str.strip, split=shlex.split)
    ]
    requirements: Annotated[
        PathNames,
        Option(INPUTS, "FILE", "More packages; repeats.", split=shlex.split, anchor=_path_in),
    ]
    recipe: Annotated[
        PathName,
        Option(INPUTS, "FILE", "What to install (the project's, or detect it).", anchor=_path_in),
    ]
    dockerfile: Annotated[
        PathName,
        Option(INPUTS, "FILE", "A Dockerfile; --source is its context.", anchor=_path_in),
    ]
    build_arg: Annotated[
        Several,
        Option(INPUTS, "NAME[=VALUE]", "For its ARG; repeats.", parse_variable, split=shlex.split),
    ]
    target: Annotated[Text, Option(INPUTS, "STAGE", "Its stage to build (the last).", str.strip)]
    profile: Annotated[
        Several,
        Option(INPUTS, "NAME", "A recipe's profile; repeats.", str.strip, split=_split_at_commas),
    ]
    arch: Annotated[Text, Option(INPUTS, "ARCH", "The architecture (this node's).", parse_arch)]


NO_CONFIG = Option(CACHE, "", "Read no file of settings.")


class CacheOptions(TypedDict, total=False):
    cache_dir: Annotated[
        PathName,
        Option(CACHE, "DIR", "The cache ($XDG_CACHE_HOME/fatsqsh).", _absolute, anchor=_path_in),
    ]
    cache_timeout: Annotated[Seconds, _timeout(CACHE, "Longest wait for its file system (10s).")]
    no_config: Annotated[Switch, NO_CONFIG]


WORK_DIR = Option(BUILDING, "DIR", "Node-local scratch for a build.", _absolute, anchor=_path_in)
NODE_CACHE = Option(
    CACHE, "DIR", "Keep layers unpacked here, on the node's disk.", _absolute, anchor=_path_in
)
NODE_CACHE_SIZE = Option(
    CACHE, "SIZE|N%", "Its limit (20% of the disk); 0 turns it off.", parse_disk_share, unit=""
)


class NodeCacheOptions(TypedDict, total=False):
    node_cache: Annotated[PathName, NODE_CACHE]
    node_cache_size: Annotated[Amount, NODE_CACHE_SIZE]


class NodeOptions(CacheOptions, total=False):
    runtime: Annotated[
        Text,
        Option(BUILDING, "auto|enroot|bwrap", "auto prefers Enroot.", one_of(RuntimeName)),
    ]
    work_dir: Annotated[PathName, WORK_DIR]


LAUNCHER = Option(BUILDING, "auto|pyxis|enroot|hook", "What will start it.", one_of(Launcher))


class DoctorOptions(NodeOptions, NodeCacheOptions, total=False):
    pass


class RequestOptions(InputOptions, NodeOptions, NodeCacheOptions, total=False):
    launcher: Annotated[Text, LAUNCHER]
    method: Annotated[
        Text, Option(BUILDING, "auto|graft|plain", "auto grafts where it can.", one_of(Method))
    ]
    refresh: Annotated[
        Switch, Option(BUILDING, "", "Build again, every layer too.", has_variable=False)
    ]
    offline: Annotated[Switch, Option(BUILDING, "", "Do not ask if a URL or a tag has changed.")]
    layered: Annotated[
        Switch, Option(BUILDING, "", "Make no fat image (on for run, srun, shell).", default=None)
    ]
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
READ_AHEAD = Option(CONTAINER, "", "Read ahead what earlier jobs read (on).", default=True)


class PyxisSwitches(TypedDict, total=False):
    """pyxis has these too, and its variables set them as well."""

    container_writable: Annotated[
        Switch,
        Option(_USER_AND_IMAGE, "", "Let CMD write to the image, and lose that.", default=None),
    ]
    container_remap_root: Annotated[
        Switch, Option(_USER_AND_IMAGE, "", "Run CMD as root.", default=None)
    ]
    container_mount_home: Annotated[
        Switch,
        Option(
            _USER_AND_IMAGE,
            "",
            "Mount your home and this directory (on); --no-container-mount-home does not.",
            default=None,
        ),
    ]


class LaunchOptions(LookupOptions, PyxisSwitches, total=False):
    unpack: Annotated[Switch, UNPACK]
    read_ahead: Annotated[Switch, READ_AHEAD]
    kernel_cache: Annotated[
        Switch, Option(CONTAINER, "", "Start with the kernels that earlier jobs compiled.")
    ]
    mount: Annotated[
        Several,
        Option(
            CONTAINER,
            "SRC[:DST][:ro]",
            "One more path for CMD to see; repeats.",
            parse_mount,
            split=shlex.split,
            anchor=_path_in,
        ),
    ]
    env: Annotated[
        Several,
        Option(
            CONTAINER,
            "NAME[=VALUE]",
            "A variable for CMD; repeats.",
            parse_variable,
            split=shlex.split,
        ),
    ]
    mount_data: Annotated[
        Switch,
        Option(CONTAINER, "", "Mount a checkout's data, and links' ends (on).", default=True),
    ]


class RunOptions(LaunchOptions, total=False):
    chdir: Annotated[
        Text,
        Option(
            CONTAINER,
            "DIR",
            "Where CMD starts, here or in the image.",
            os.path.realpath,
            has_variable=False,
        ),
    ]


PARTITION = Option(BUILDER, "NAME", "Its partition.")
ACCOUNT = Option(BUILDER, "NAME", "Its account.")
QOS = Option(BUILDER, "NAME", "Its quality of service.")
TIME = Option(BUILDER, "LIMIT", "Its time limit, as sbatch reads it.")
CPUS = _count(BUILDER, "Its CPUs (2).")
MEM = Option(BUILDER, "SIZE", "Its memory, as sbatch reads it.")


class BuilderJobOptions(CacheOptions, total=False):
    """The builder job's options that have the same names in `submit` and `srun`."""

    sbatch_arg: Annotated[
        Several,
        Option(BUILDER, "ARG", "As in --sbatch-arg=--nice; repeats.", split=shlex.split),
    ]
    builder_command: Annotated[
        Text, Option(BUILDER, "COMMAND", "How to run fatsqsh on its node.", shlex.split)
    ]
    timeout: Annotated[Seconds, duration(BUILDER, "Longest wait for it (1h).")]


class SubmitOptions(RequestOptions, BuilderJobOptions, total=False):
    partition: Annotated[Text, PARTITION]
    account: Annotated[Text, ACCOUNT]
    qos: Annotated[Text, QOS]
    time: Annotated[Text, TIME]
    cpus: Annotated[Amount, CPUS]
    mem: Annotated[Text, MEM]
    no_wait: Annotated[Switch, Option(BUILDER, "", "Give its job id, and do not wait.")]


class SrunOptions(LaunchOptions, BuilderJobOptions, total=False):
    """srun has a --partition and so on of its own, so the builder's begin with --builder-."""

    builder_partition: Annotated[Text, PARTITION._replace(stands_for="partition")]
    builder_account: Annotated[Text, ACCOUNT._replace(stands_for="account")]
    builder_qos: Annotated[Text, QOS._replace(stands_for="qos")]
    builder_time: Annotated[Text, TIME._replace(stands_for="time")]
    builder_cpus: Annotated[Text, CPUS._replace(stands_for="cpus")]
    builder_mem: Annotated[Text, MEM._replace(stands_for="mem")]


class PruneOptions(CacheOptions, total=False):
    older_than: Annotated[Seconds, duration(_PRUNING, "What has been unused for longer (7d).")]
    max_size: Annotated[Amount, size(_PRUNING, "Keep the cache within this size.")]
    min_free: Annotated[
        Amount, Option(_PRUNING, "SIZE|N%", "Keep this much space free.", parse_disk_share, unit="")
    ]
    force: Annotated[
        Switch, Option(_PRUNING, "", "Also what was used within the hour.", has_variable=False)
    ]
    dry_run: Annotated[Switch, Option(_PRUNING, "", "Make the plan, and remove nothing.")]
    work_dir: Annotated[
        PathName, WORK_DIR._replace(topic=_PRUNING, help="Where killed builds left their scratch.")
    ]
    node_cache: Annotated[
        PathName,
        NODE_CACHE._replace(topic=_PRUNING, help="Also this node's old trees."),
    ]


class AllOptions(SrunOptions, SubmitOptions, PruneOptions, total=False):
    pass


class Setting(NamedTuple):
    name: str  # of its value
    option: Option


# These flags make sense for one call only.
NOT_SETTINGS = (
    *("source", "key", "refresh", "chdir", "no-wait", "no-config", "force", "dry-run"),
    *("format", "strict", "verbose", "quiet"),
)
OPTIONS_OF_SRUN = ("gpus", "gres", "nodes", "ntasks", "cpus-per-task")  # likely guesses at settings
# A checkout may be anybody's, so its file must not run a program on the host, or reach the cache.
NOT_FOR_PROJECTS = frozenset(
    {
        *("builder_command", "sbatch_arg", "cache_dir", "work_dir"),
        *("node_cache", "node_cache_size", "older_than", "max_size", "min_free"),
    }
)


def _all_settings() -> dict[str, Setting]:
    settings = {}
    for name, option in options_in(AllOptions).items():
        key = "mounts" if name == "mount" else flag_of(name).removeprefix("--")
        if key not in NOT_SETTINGS:
            settings[key] = Setting(option.stands_for or name, option)
    return settings


SETTINGS = MappingProxyType(_all_settings())
BESIDE_A_RECIPE = (*SETTINGS, "source")  # in a project's file
