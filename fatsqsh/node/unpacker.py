"""A program that unpacks images into the node cache behind a job, at the lowest priority.

    python -m fatsqsh.node.unpacker NODE_CACHE BUDGET SHARED_CACHE IMAGE...

No job waits for it. Slurm may kill it with its job step, and the next job then starts another.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.verify import retire_damaged
from fatsqsh.core import context, process, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import uid_on_host
from fatsqsh.core.units import DAY, DiskShare
from fatsqsh.node.directory import Busy, NodeCache, expire_part
from fatsqsh.node.trees import (
    Damaged,
    Packed,
    Tree,
    hold_tree,
    make_tree,
    recent_failure,
    remember_failure,
)

_LONGEST_IDLE = 7 * DAY
_SECONDS_BETWEEN_LOOKS = 0.2
# Outside a cgroup, Linux gives each session an equal share, whatever its processes' priorities.
# SCHED_IDLE is worse than nice: a busy CPU then looks free to a job in another session,
# which queues there after each round trip to FUSE.
_LOWEST_PRIORITY = (
    *("/bin/sh", "-c", '{ echo 19 >/proc/self/autogroup; } 2>/dev/null; exec nice -n 19 "$@"'),
    "fatsqsh",
)


def start_unpacker(node: NodeCache, cache: Cache, images: Sequence[Path]) -> None:
    """`images` are all of the job's, so that no tree of theirs is evicted for another."""
    env = {"PYTHONPATH": ":".join(filter(os.path.isabs, sys.path))}
    for name in ("LD_LIBRARY_PATH", "SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK"):
        env[name] = context.environ().get(name, "")
    python = [sys.executable, "-P", "-X", "utf8", "-m", "fatsqsh.node.unpacker"]
    arguments = map(str, [node.top, node.budget, cache.directory, *images])
    process.start_detached([*_LOWEST_PRIORITY, *python, *arguments], env)


def unpack(
    node: NodeCache,
    cache: Cache,
    image: Packed,
    locks: ExitStack,
    patience: float,
    before: Sequence[str] = (),
) -> Tree | None:
    """The image's tree, once made. None if another process is at it for longer than `patience`.

    Raises a Failure, which is also remembered for the next jobs.
    """
    while not (tree := hold_tree(node, image, locks)):
        try:
            make_tree(node, image, before)
        except Busy:
            if patience <= 0:
                return None
            tasks.sleep(tasks.TICK)
            patience -= tasks.TICK
        except Exception as error:
            remember_failure(node, image, str(error))
            if isinstance(error, Damaged):
                retire_damaged(cache, [image.path])
                raise
            raise Failure(Cause.FILESYSTEM, str(error)) from None
        else:
            return hold_tree(node, image, locks)
    return tree


def taking_over(node: NodeCache, seconds: float) -> AbstractContextManager[object]:
    """For a job that waits for its trees, which on a busy node the unpacker would take long over.

    The user's unpackers end when they find this lock taken, and the job goes on with their copy.
    """
    return node.lock("waiting", seconds)


def _is_taken_over(node: NodeCache) -> bool:
    try:
        with taking_over(node, seconds=_SECONDS_BETWEEN_LOOKS):
            return False
    except TimeoutError:
        return True


def _unpack_all(node: NodeCache, cache: Cache, paths: Sequence[str]) -> None:
    with ExitStack() as locks:
        images = [Packed.at(Path(path)) for path in paths]
        lacking = [image for image in images if not hold_tree(node, image, locks)]
        expire_part(node.part, _LONGEST_IDLE)
        for image in sorted(lacking, key=lambda image: image.effort):
            with suppress(Failure):
                if not recent_failure(node, image):
                    unpack(node, cache, image, locks, 0, _LOWEST_PRIORITY)


def main(top: str, budget: str, shared_cache: str, *paths: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the process that started this one ignores it
    node = NodeCache(top, DiskShare(int(budget)))
    cache = Cache(shared_cache, uid=uid_on_host())
    # With one unpacker for each user, a node puts no more than one read at a time on the storage.
    with (
        context.using(context.Context()),
        node.lock("unpacker"),
        tasks.Task(lambda: _unpack_all(node, cache, paths)) as unpacking,
    ):
        while not unpacking.wait(_SECONDS_BETWEEN_LOOKS) and not _is_taken_over(node):
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
