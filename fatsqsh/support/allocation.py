"""What this process may use. Tools that size themselves by the node get killed in a small job on a large one."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fatsqsh.support import context
from fatsqsh.support.units import MIB


def cpus() -> int:
    limits = [
        len(os.sched_getaffinity(0)),
        _number("SLURM_CPUS_ON_NODE"),
        _number("SLURM_CPUS_PER_TASK"),
    ]
    limits += [-(-int(quota) // int(period)) for quota, period in _cgroup_limits("cpu.max")]
    return min(limit for limit in limits if limit)


def memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [_number("SLURM_MEM_PER_NODE") * MIB, _number("SLURM_MEM_PER_CPU") * cpus() * MIB]
    limits += [
        int(words[0])
        for name in ("memory.max", "memory.limit_in_bytes")
        for words in _cgroup_limits(name)
    ]
    return min(limit for limit in limits if limit)


def _number(variable: str) -> int:
    value = context.environ().get(variable, "")
    return int(value) if value.isdecimal() else 0


def _cgroup_limits(name: str) -> Iterator[list[str]]:
    """The words of the file `name` in our cgroups and their ancestors, where it sets a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            for path in (Path(group), *Path(group).parents):
                with suppress(OSError):
                    words = Path(f"/sys/fs/cgroup/{controller}/{path}/{name}").read_text().split()
                    if words[0].isdecimal():
                        yield words
