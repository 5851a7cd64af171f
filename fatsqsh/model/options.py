"""The options that the API and the command line share. Each is declared once.

`cache_dir` is the keyword, `--cache-dir` the flag and `FATSQSH_CACHE_DIR` the variable.
"""

import os
import shlex
from collections.abc import Sequence
from typing import Annotated, TypedDict

from fatsqsh.model.references import parse_arch, parse_sha256
from fatsqsh.model.request import Method, RuntimeName
from fatsqsh.support.errors import UsageError
from fatsqsh.support.option import Option, one_of
from fatsqsh.support.units import parse_count, parse_duration, parse_size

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
    """These make the key."""

    base: Annotated[PathName, Option(INPUTS, "IMAGE", "A .sqsh file or a registry image.")]
    tarball: Annotated[PathName, Option(INPUTS, "URL|PATH", "A tar, a zip or a single wheel.")]
    sha256: Annotated[
        Text, Option(INPUTS, "HEX", "The tarball's checksum; saves asking for it.", parse_sha256)
    ]
    tarball_id: Annotated[Text, Option(INPUTS, "NAME", "Stands for the URL in the key.", str.strip)]
    source: Annotated[PathName, Option(INPUTS, "DIR", "A checkout, in place of a tarball.")]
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


class RequestOptions(InputOptions, NodeOptions, total=False):
    method: Annotated[
        Text, Option(BUILDING, "auto|graft|plain", "auto grafts where it can.", one_of(Method))
    ]
    refresh: Annotated[
        Switch, Option(BUILDING, "", "Build again, every layer too.", has_variable=False)
    ]
    layered: Annotated[Switch, Option(BUILDING, "", "Keep the layers, and make no fat image.")]
    retry_after: Annotated[Seconds, duration(BUILDING, "How long a failure is remembered (10m).")]
    deps_max_age: Annotated[Seconds, duration(BUILDING, "How long a layer is reused (24h).")]
    lock_timeout: Annotated[Seconds, duration(LIMITS, "Longest wait for another builder (45m).")]
    build_timeout: Annotated[Seconds, _timeout(LIMITS, "Longest build (2h).")]
    network_timeout: Annotated[Seconds, _timeout(LIMITS, "Longest silence of a server (30s).")]
    takeover_after: Annotated[Seconds, _timeout(LIMITS, "Longest silence of a builder (60s).")]
    max_unpacked_size: Annotated[Amount, size(LIMITS, "Limit on the unpacked tarball (200G).")]
    max_members: Annotated[Amount, _count(LIMITS, "Limit on the tarball's members (2000000).")]


CONTAINER = "The container"


class LaunchOptions(RequestOptions, total=False):
    unpack: Annotated[Switch, Option(CONTAINER, "", "Unpack the image, for a job that reads much.")]


PARTITION = Option(BUILDER, "NAME", "Its partition.")
ACCOUNT = Option(BUILDER, "NAME", "Its account.")
QOS = Option(BUILDER, "NAME", "Its quality of service.")
TIME = Option(BUILDER, "LIMIT", "Its time limit, as sbatch reads it.")
CPUS = _count(BUILDER, "Its CPUs (2).")
MEM = Option(BUILDER, "SIZE", "Its memory, as sbatch reads it.")


class BuilderOptions(RequestOptions, total=False):
    """What `submit` and `srun` call by the same names."""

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
