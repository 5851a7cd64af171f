"""The CPUs and memory that this process may use.

Tools that size themselves by the node get killed in a small job on a large node.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fatsqsh.core import context
from fatsqsh.core.units import MIB


def cpus() -> int:
    limits = [
        len(os.sched_getaffinity(0)),
        _slurm_limit("SLURM_CPUS_ON_NODE"),
        _slurm_limit("SLURM_CPUS_PER_TASK"),
    ]
    for quota, period in _cgroup_limits("cpu.max"):
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limit for limit in limits if limit)


def memory() -> int:
    """In bytes."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        _slurm_limit("SLURM_MEM_PER_NODE") * MIB,
        _slurm_limit("SLURM_MEM_PER_CPU") * cpus() * MIB,
    ]
    for name in ("memory.max", "memory.limit_in_bytes"):  # of cgroup v2 and v1
        limits += [int(words[0]) for words in _cgroup_limits(name)]
    return min(limit for limit in limits if limit)


def _slurm_limit(variable: str) -> int:
    """The number in a Slurm variable, or 0 for no limit."""
    value = context.environ().get(variable, "")
    if not value.isdecimal():
        return 0
    return int(value)


def _cgroup_limits(name: str) -> Iterator[list[str]]:
    """The words of the file `name`, in each of our cgroups where it sets a limit."""
    for cgroup in _cgroups():
        with suppress(OSError):
            words = (cgroup / name).read_text().split()
            if words[0].isdecimal():
                yield words


def _cgroups() -> Iterator[Path]:
    """The directories of our cgroups and of their ancestors, whose limits bind us too."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            for path in (Path(group), *Path(group).parents):
                yield Path(f"/sys/fs/cgroup/{controller}/{path}")
